"""The top-p threshold on a GPU, for rows too flat to settle among their best few tokens.

Which rows those are is known only on the device, so the kernel is launched for all of them, and
the settled ones leave at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sv_backend.sampling.fast_paths import with_fast_path

_STRIDE = 4096


@triton.jit
def bisect(
    scores: tl.tensor,
    needed: tl.tensor,
    unsettled: tl.tensor,
    floor: tl.tensor,
    width: tl.tensor,
    STRIDE: tl.constexpr,
) -> None:
    """The highest score such that it and all above it hold the needed mass.

    Scores are at most 0, and the bits of their magnitudes sort as integers: 31 halvings.
    """
    row = tl.program_id(0)
    if tl.load(unsettled + row) != 0:
        start, mass = scores + row.to(tl.int64) * width, tl.load(needed + row)
        low, high = tl.full([], 0, tl.int32), tl.full([], 0x7F7FFFFF, tl.int32)
        for _ in range(31):
            middle = low + (high - low) // 2
            cut = -middle.to(tl.float32, bitcast=True)
            held = tl.zeros([STRIDE], tl.float32)
            for first in range(0, width, STRIDE):
                column = first + tl.arange(0, STRIDE)
                score = tl.load(start + column, column < width, -float("inf"))
                held += tl.where(score >= cut, tl.exp(score), 0.0)
            enough = tl.sum(held, 0) >= mass
            low, high = (
                tl.where(enough, low, tl.minimum(middle + 1, high)),
                tl.where(enough, middle, high),
            )
        tl.store(floor + row, -high.to(tl.float32, bitcast=True))


def _by_bisection(scores: Tensor, needed: Tensor, unsettled: Tensor, floor: Tensor) -> Tensor:
    with torch.cuda.device_of(scores):
        arguments = scores.contiguous(), needed, unsettled.int(), (floor := floor.clone())
        bisect[(len(scores),)](*arguments, scores.shape[1], _STRIDE, num_warps=16)
    return floor


def top_p_threshold(scores: Tensor, needed: Tensor, unsettled: Tensor, floor: Tensor) -> Tensor:
    """`floor` [R, 1], but in the `unsettled` rows the score down to which the mass is `needed`."""
    ranked = scores.sort(descending=True).values
    short = (ranked.exp().cumsum(1) < needed).sum(1, keepdim=True)
    lowest = ranked.gather(1, short.clamp(max=scores.shape[1] - 1))
    return torch.where(unsettled[:, None], lowest, floor)


settle = with_fast_path(top_p_threshold, _by_bisection)
