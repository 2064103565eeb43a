"""Turns the target's logits into what each request emits."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sv_backend.request import Logprobs
from sv_backend.round import Round
from sv_backend.sampling.acceptance import Acceptance
from sv_backend.sampling.processing import process


@dataclass(frozen=True)
class Verdict:
    tokens: np.ndarray  # [B, depth + 1]; the first `emitted` are output
    emitted: np.ndarray  # [B] accepted draft tokens + 1; 0 while a prompt is being read
    verified: np.ndarray  # [B] draft tokens fed to the target
    failed: np.ndarray  # [B] the position after the emitted ones had no finite logits
    matched: np.ndarray  # [B, depth] the draft token equals the target's
    observed: np.ndarray  # [B, depth] where `matched` tells: a target row, and no earlier miss
    logprobs: list[np.ndarray] | None  # ids and values, each [B, depth + 1, 1 + rivals]

    def logprobs_of(self, index: int, rivals: int) -> list[Logprobs]:
        assert self.logprobs
        ids, values = (part[index, : self.emitted[index], : 1 + rivals] for part in self.logprobs)
        rows = zip(ids.astype(np.int64).tolist(), values.tolist(), strict=True)
        return [dict(zip(*row, strict=True)) for row in rows]


def judge(
    logits: Tensor, round: Round, verified: np.ndarray, draft_probs: Tensor, acceptance: Acceptance
) -> Verdict:
    """`logits` holds `verified + 1` rows for each request that samples."""
    plan, depth = round.plan, round.depth
    counts = (verified + 1) * plan.sampling
    rows = round.rows(counts)
    rivals = min(int(rows.params["logprobs"].max(initial=-1)), logits.shape[1])
    # All that the host needs, in one copy. Per position: the draft token, the target's, then for
    # logprobs the rivals' ids, and the values of the token and its rivals. Ids fit in a float32.
    sheet = logits.new_full((len(counts), depth + 1, 2 + max(2 * rivals + 1, 0)), -1)
    sheet[:, :depth, 0] = round.drafts
    for part, piece in rows.chunks(logits):
        asking = np.flatnonzero(part.params["logprobs"] >= 0)
        # The target's own distribution, before penalties, temperature and filters.
        raw = piece[round.upload(asking)].log_softmax(1) if len(asking) else None
        scores, broken = process(piece, part)
        chosen = acceptance.choose(scores, part, draft_probs)
        sheet[:, :, 1][part.cells] = chosen.masked_fill(broken, -1).float()
        if raw is not None:
            own, best = raw.gather(1, chosen[round.upload(asking), None]), raw.topk(rivals)
            sheet[:, :, 2:][part[asking].cells] = torch.cat([best.indices, own, best.values], 1)

    host = sheet.cpu().numpy()
    drafts, tokens = host[:, :depth, 0].astype(np.int64), host[:, :, 1].astype(np.int64)
    matched = tokens[:, :depth] == drafts
    offsets = np.arange(depth)
    accepted = np.cumprod(matched & (offsets < verified[:, None]), 1).sum(1)
    failed = plan.sampling & (tokens[np.arange(len(tokens)), accepted] < 0)
    emitted = (accepted + 1) * plan.sampling - failed
    observed = offsets < np.minimum(emitted, plan.depths)[:, None]
    logprobs = np.split(host[:, :, 1:], 2, axis=2) if rivals >= 0 else None
    return Verdict(tokens, emitted, verified, failed, matched, observed, logprobs)
