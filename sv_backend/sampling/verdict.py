"""Turns the target's logits into what each request emits."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sv_backend.request import Logprobs
from sv_backend.round import Round, Rows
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
    logprobs: dict[tuple[int, int], Logprobs]  # by request and offset, for those that asked


def judge(
    logits: Tensor, round: Round, verified: np.ndarray, draft_probs: Tensor, acceptance: Acceptance
) -> Verdict:
    """`logits` holds `verified + 1` rows for each request that samples."""
    plan, depth = round.plan, round.depth
    counts = (verified + 1) * plan.sampling
    rows = round.rows(counts)
    chosen = torch.full((len(counts), depth + 1), -1, device=round.device)
    logprobs: dict[tuple[int, int], Logprobs] = {}
    for part, piece in rows.chunks(logits):
        asking = np.flatnonzero(part.params["logprobs"] >= 0)
        raw = piece[round.upload(asking)].log_softmax(1) if len(asking) else None
        scores, broken = process(piece, part)
        chosen[part.cells] = acceptance.choose(scores, part, draft_probs).masked_fill_(broken, -1)
        if raw is not None:
            logprobs.update(_logprobs(raw, part[asking], chosen))

    tokens, drafts = np.split(torch.cat([chosen, round.drafts], 1).cpu().numpy(), [depth + 1], 1)
    matched = tokens[:, :depth] == drafts
    offsets = np.arange(depth)
    accepted = np.cumprod(matched & (offsets < verified[:, None]), 1).sum(1)
    failed = plan.sampling & (tokens[np.arange(len(tokens)), accepted] < 0)
    emitted = (accepted + 1) * plan.sampling - failed
    observed = offsets < np.minimum(emitted, plan.depths)[:, None]
    return Verdict(tokens, emitted, verified, failed, matched, observed, logprobs)


def _logprobs(raw: Tensor, rows: Rows, chosen: Tensor) -> dict[tuple[int, int], Logprobs]:
    """The target's own distribution, before penalties, temperature and filters."""
    wanted = rows.params["logprobs"]
    rivals = raw.topk(min(int(wanted.max()), raw.shape[1])).indices
    ids = torch.cat([chosen[rows.cells].clamp(min=0)[:, None], rivals], 1)
    cells = zip(rows.owners.tolist(), rows.offsets.tolist(), strict=True)
    entries = zip(cells, wanted + 1, ids.tolist(), raw.gather(1, ids).tolist(), strict=True)
    return {cell: dict(zip(i[:n], values[:n], strict=True)) for cell, n, i, values in entries}
