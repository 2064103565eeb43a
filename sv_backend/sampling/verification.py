"""Turns the target's logits into what each request emits."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sv_backend.request import Logprobs
from sv_backend.runner.spec_batch import LogitRows, SpecBatch
from sv_backend.sampling.acceptance import Acceptance
from sv_backend.sampling.processing import process


@dataclass(frozen=True)
class Verdict:
    tokens: np.ndarray  # [B, depth + 1]; the first `emitted` are output
    emitted: np.ndarray  # [B] accepted draft tokens + 1; 0 while a prompt is being read
    verified: np.ndarray  # [B] draft tokens and siblings fed to the target
    failed: np.ndarray  # [B] the position after the emitted ones had no finite logits
    matched: np.ndarray  # [B, depth] the draft token equals the target's
    observed: np.ndarray  # [B, depth] where `matched` tells: a target row, and no earlier miss
    logprobs: list[np.ndarray] | None  # ids and values, each [B, depth + 1, 1 + rivals]
    siblings: np.ndarray  # [B] how many were fed
    sibling_matched: np.ndarray  # [B, depth] like `matched`, for siblings whether fed or not
    sibling_taken: np.ndarray  # [B] one that was fed was accepted
    sibling_rank: np.ndarray  # [B] which of the request's that was

    def logprobs_of(self, index: int, rivals: int) -> list[Logprobs]:
        assert self.logprobs
        ids, values = (part[index, : self.emitted[index], : 1 + rivals] for part in self.logprobs)
        rows = zip(ids.astype(np.int64).tolist(), values.tolist(), strict=True)
        return [dict(zip(*row, strict=True)) for row in rows]


def verify_drafts(
    logits: Tensor,
    batch: SpecBatch,
    verified: np.ndarray,
    siblings: np.ndarray | None,
    draft_probs: Tensor,
    acceptance: Acceptance,
) -> Verdict:
    """For each request that samples, `logits` holds `verified + 1` rows, then one per sibling."""
    plan, depth = batch.plan, batch.depth
    offsets, everyone = np.arange(depth + 1), np.arange(len(verified))
    # [B, 2, depth + 1]: whether there is a row for each position, after the draft or a sibling.
    scored = np.zeros((len(verified), 2, depth + 1), bool)
    scored[:, 0] = (offsets <= verified[:, None]) & plan.sampling[:, None]
    scored[:, 1, 1:] = False if siblings is None else siblings
    sheet = _sheet(logits, batch, scored, draft_probs, acceptance)
    guesses, picks = sheet[:, :, :depth, 0].astype(np.int64), sheet[..., 1].astype(np.int64)

    matched, sibling_matched = (picks[:, 0, :depth] == guesses[:, line] for line in (0, 1))
    accepted = np.cumprod(matched & scored[:, 0, 1:], 1).sum(1)
    failed = plan.sampling & (picks[everyone, 0, accepted] < 0)
    emitted = (accepted + 1) * plan.sampling - failed
    observed = offsets[:-1] < np.minimum(emitted, plan.depths)[:, None]

    standing = scored[:, 1, 1:] & (offsets[:-1] == accepted[:, None])
    right = standing & sibling_matched & (picks[:, 1, 1:] >= 0)
    results = sheet[:, 0, :, 1:]
    results[:, 1:][right] = sheet[:, 1, 1:, 1:][right]
    count, taken = scored[:, 1].sum(1), right.any(1)
    return Verdict(
        tokens=results[:, :, 0].astype(np.int64),
        emitted=emitted + taken,
        verified=verified + count,
        failed=failed,
        matched=matched,
        observed=observed,
        logprobs=np.split(results, 2, axis=2) if results.shape[2] > 1 else None,
        siblings=count,
        sibling_matched=sibling_matched,
        sibling_taken=taken,
        sibling_rank=(scored[:, 1] & (offsets <= accepted[:, None])).sum(1),
    )


def _sheet(
    logits: Tensor,
    batch: SpecBatch,
    scored: np.ndarray,
    draft_probs: Tensor,
    acceptance: Acceptance,
) -> np.ndarray:
    """All that the host needs, in one copy. Ids fit in a float32.

    Per cell of `scored`: the token guessed there, the target's, then for logprobs the rivals' ids,
    and the values of the token and its rivals.
    """
    req_indices, _, offsets = np.nonzero(scored)
    rows = LogitRows(batch, req_indices, offsets)
    rivals = min(int(rows.params["logprobs"].max(initial=-1)), logits.shape[1])
    sheet = logits.new_full((*scored.shape, 2 + max(2 * rivals + 1, 0)), -1)
    sheet[:, 0, :-1, 0], sheet[:, 1, :-1, 0] = batch.drafts, batch.siblings
    lines, cells = sheet.flatten(0, 2), np.flatnonzero(scored)
    for part, piece in rows.chunks(logits):
        own, cells = np.split(cells, [len(piece)])
        asking = np.flatnonzero(part.params["logprobs"] >= 0)
        # The target's own distribution, before penalties, temperature and filters.
        raw = piece[batch.upload(asking)].log_softmax(1) if len(asking) else None
        scores, broken = process(piece, part)
        chosen = acceptance.choose(scores, part, draft_probs)
        lines[batch.upload(own), 1] = chosen.masked_fill(broken, -1).float()
        if raw is not None:
            value, best = raw.gather(1, chosen[batch.upload(asking), None]), raw.topk(rivals)
            lines[batch.upload(own[asking]), 2:] = torch.cat([best.indices, value, best.values], 1)
    return sheet.cpu().numpy()
