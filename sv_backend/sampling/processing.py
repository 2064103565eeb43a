"""Applies each request's sampling parameters to rows of logits.

A row sees the known tokens and the draft tokens on its own path, and nothing else. So it is
treated just as plain decoding would treat it, and there is nothing to roll back.
"""

import numpy as np
import torch
from torch import Tensor

from sv_backend.runner.spec_batch import LogitRows
from sv_backend.sampling import fast_paths
from sv_backend.sampling.constraints import constrain

_FIRST_CANDIDATES = 128
_BINS_PER_NAT = 64
_NO_MASS = -100.0  # a score whose exponential is nothing in float32


def process(logits: Tensor, rows: LogitRows) -> tuple[Tensor, Tensor]:
    """Scores whose softmax is the distribution to draw from, and which rows were not finite.

    A row that was not finite comes back uniform. `logits` is overwritten.
    """
    params = rows.params
    constrain(logits, rows)
    _penalise(logits, rows)
    _forbid_stopping(logits, rows)

    # A CPU skips the passes that no row needs. Fused, they are free, and skipping would recompile.
    always = logits.is_cuda
    scores, broken = _rescale(
        logits,
        rows.column("temperature") if always or (params["temperature"] != 1).any() else None,
        rows.column("min_p") if always or params["min_p"].any() else None,
    )
    if len(cut := np.flatnonzero((params["top_k"] > 0) | (params["top_p"] < 1))):
        index = rows.batch.upload(cut)
        floor = scores.new_full((len(scores), 1), -torch.inf)
        floor[index] = _lowest_kept(scores[index], rows[cut])
        scores.masked_fill_(scores < floor, -torch.inf)
    return scores, broken


@fast_paths.fused
def _rescale(
    logits: Tensor, temperature: Tensor | None, min_p: Tensor | None
) -> tuple[Tensor, Tensor]:
    peak = logits.amax(1, keepdim=True)
    broken = ~peak.isfinite()
    scores = logits - peak
    if torch.compiler.is_compiling() or logits.is_cuda or broken.any():
        scores.masked_fill_(broken, 0)
    if temperature is not None:
        scores /= temperature
    if min_p is not None:
        scores.masked_fill_(scores < min_p.log(), -torch.inf)
    return scores, broken[:, 0]


def _penalise(logits: Tensor, rows: LogitRows) -> None:
    """Touches only a request's distinct tokens, and the draft tokens before each row."""
    if not len(which := np.flatnonzero(rows.params["penalised"])):
        return
    rows, batch = rows[which], rows.batch
    req_indices, ids, counts = batch.token_counts
    own = batch.upload(np.searchsorted(req_indices, rows.req_indices))
    ids, counts = ids[own].long(), counts[own].float()
    if depth := int(rows.depths.max()):
        before = batch.upload(np.arange(depth) < rows.depths[:, None])
        drafts = torch.where(before, rows.paths(), ids[:, :1])
        ids, counts = torch.cat([ids, drafts], 1), torch.cat([counts, before], 1)
    # A token may stand in a row twice, so its counts are summed, and its entries write one value.
    counts = logits.new_zeros(len(ids), logits.shape[1]).scatter_add_(1, ids, counts).gather(1, ids)

    repetition, presence, frequency = (
        rows.column(f"{name}_penalty") for name in ("repetition", "presence", "frequency")
    )
    entries = batch.upload(which)[:, None], ids
    old = logits[entries]
    new = torch.where(old > 0, old / repetition, old * repetition)
    logits[entries] = new - frequency * counts - presence * (counts > 0)


def _forbid_stopping(logits: Tensor, rows: LogitRows) -> None:
    early = (rows.positions < rows.params["min_length"]) & ~rows.params["constrained"]
    if early.any():
        ids = rows.batch.table.stop_ids[rows.slots]
        row, column = np.nonzero((ids >= 0) & early[:, None])
        entries = rows.batch.upload(row), rows.batch.upload(ids[row, column])
        logits[entries] = logits.new_full(
            (), -torch.inf
        )  # a Python number would be a blocking copy


def _lowest_kept(scores: Tensor, rows: LogitRows) -> Tensor:
    """The score [R, 1] below which top-k, then top-p, drop a token. Ties stay together.

    Sorting a vocabulary is slow, so only the best few are ranked, which settles most rows.
    """
    width = scores.shape[1]
    top_k = rows.params["top_k"] * (rows.params["top_k"] < width)
    candidates = min(max(_FIRST_CANDIDATES, int(top_k.max())), width)
    best = scores.topk(candidates).values
    kth = best.gather(1, rows.batch.upload(np.maximum(top_k - 1, 0))[:, None])
    floor = kth.masked_fill(rows.batch.upload(top_k == 0)[:, None], -torch.inf)
    if (rows.params["top_p"] == 1).all():
        return floor

    top_p = rows.column("top_p")
    kept = scores.masked_fill(scores < floor, -torch.inf) if top_k.any() else scores
    needed = top_p * kept.exp().sum(1, keepdim=True)
    short = (best.exp().cumsum(1) < needed).sum(1, keepdim=True)
    nucleus = best.gather(1, short.clamp(max=candidates - 1))
    floor = torch.where(top_p < 1, torch.maximum(floor, nucleus), floor)
    unsettled = ((short == candidates) & (top_p < 1))[:, 0]
    if candidates < width and scores.is_cuda:
        from sv_backend.sampling.nucleus import settle

        floor = settle(kept, needed, unsettled, floor)
    elif candidates < width:
        for row in np.flatnonzero(unsettled.numpy()).tolist():
            floor[row] = _nucleus_floor(kept[row].numpy(), needed[row].item())
    return floor


def _nucleus_floor(scores: np.ndarray, needed: float) -> float:
    """For a flat row: a histogram of its mass leaves only one bin to sort."""
    scores = scores[scores > _NO_MASS]
    bins = (scores * -_BINS_PER_NAT).astype(np.intp)
    totals = np.bincount(bins, np.exp(scores)).cumsum()
    last = np.searchsorted(totals[:-1], needed)
    edge = np.sort(scores[bins == last])[::-1]
    held = (totals[last - 1] if last else 0) + np.exp(edge).cumsum(dtype=float)
    return float(edge[np.searchsorted(held[:-1], needed)])
