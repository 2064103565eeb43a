"""bfloat16 weights in 12 bits each, with none changed: a quarter less to read in every pass.

Nearly all of a column's weights lie within 16 binades of its largest, so 4 bits hold an exponent,
counted up from the column's floor. A code keeps bfloat16's sign bit and its low 11 bits. Of four
pairs of weights, three are stored so, and the fourth fills the 4 bits that each of those leaves
spare, lowest bits first. The micro-kernel reads a floor as 2 ** -15, and rescales at the end.

The few weights below the floor, zeros included, are coded as the floor. Each gets two patches: one
takes the floor out of the sum again, and one puts the weight in.

A panel's codes are followed by its tail, in 32-bit words: 16 scales, the number of patches, and two
words for each patch. Those are 16 * (its pair of inputs) + its column, and its pair of weights.
"""

from collections.abc import Callable

import numpy as np

from sv_backend.runtimes.pytorch.cpu.jit import kernel
from sv_backend.runtimes.pytorch.cpu.microkernel import PANEL, TILE_COLUMNS

GROUP = 8  # weights of a column in one step
_STEP_WORDS = 3 * PANEL
_FLOOR = np.float32(2**-15)
_NOT_FINITE = (255 - 15) << 23  # the floor under a NaN or an infinity
_LONGEST_TAIL = 1 / 16  # of the codes. Trained weights need a tenth of this; pruned ones, far more.


def encode(weight: np.ndarray, take: Callable[[int], np.ndarray]) -> np.ndarray | None:
    """[N, K] as panels [N / 16, steps and tail, 48], in the bytes that `take` gives.

    None if the patches would eat up the gain, or a weight is not finite.
    """
    steps, count = -(-weight.shape[1] // GROUP), 2 * -(-len(weight) // TILE_COLUMNS)
    floors, below, counts = _survey(weight)
    listed = np.bincount(np.arange(len(weight)) // PANEL, counts, count).astype(np.int64)
    length = -(-(PANEL + 1 + 4 * listed.max()) // _STEP_WORDS)
    if length > 1 + _LONGEST_TAIL * steps or floors.max() >= _NOT_FINITE:
        return None

    columns, inputs = np.divmod(np.flatnonzero(below), weight.shape[1])
    panel, lane = np.divmod(columns, PANEL)
    scales = floors.view(np.float32) / _FLOOR
    small = (weight[columns, inputs].astype(np.uint32) << 16).view(np.float32) / scales[columns]
    values = np.stack([np.full_like(small, -_FLOOR), small], 1).view(np.uint32) >> 16
    rank = np.arange(len(panel)) - np.searchsorted(panel, panel)
    patch_words = PANEL + 1 + 4 * rank[:, None] + [0, 2]
    tails = np.zeros((count, length * _STEP_WORDS), np.uint32)
    tails[:, :PANEL].flat[: len(scales)] = scales.view(np.uint32)
    tails[:, PANEL] = 2 * listed
    tails[panel[:, None], patch_words] = (inputs // 2 * PANEL + lane)[:, None]
    tails[panel[:, None], patch_words + 1] = values << (inputs % 2 * 16)[:, None]

    panels = take(4 * count * (steps + length) * _STEP_WORDS).view(np.int32)
    panels = panels.reshape(count, -1, _STEP_WORDS)
    _write_codes(weight, floors, panels)
    panels[:, steps:] = tails.view(np.int32).reshape(count, length, -1)
    return panels


@kernel
def _survey(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's floor, as the bits of a float32, then which weights are below it, and how many.

    A column of zeros has a floor of 0, and so a scale of 0.
    """
    floors, below = np.empty(len(weight), np.int32), np.empty(weight.shape, np.bool_)
    counts = np.zeros(len(weight), np.int64)
    for column in range(len(weight)):
        source, flags, peak = weight[column], below[column], np.int32(0)
        for i in range(len(source)):
            peak = np.int32(max(peak, np.int32(source[i] & 0x7FFF)))
        floor = np.int32(max(int(peak >> 7) - 15, 1) << 7 if peak else 0)
        floors[column] = floor << 16
        total = 0
        for i in range(len(source)):
            flags[i] = np.int32(source[i] & 0x7FFF) < floor
            total += flags[i]
        counts[column] = total
    return floors, below, counts


@kernel
def _write_codes(weight: np.ndarray, floors: np.ndarray, panels: np.ndarray) -> None:
    codes = np.zeros(weight.shape[1] + -weight.shape[1] % GROUP, np.uint16)
    groups = codes.view(np.uint32).reshape(-1, GROUP // 2)
    for column in range(len(weight)):
        source, floor = weight[column], np.int32(floors[column] >> 16)
        for i in range(len(source)):
            size = np.int32((source[i] & 0x7FFF) - floor)
            codes[i] = 0 if size < 0 else source[i] & 0x8000 | size
        panel, lane = panels[column // PANEL], column % PANEL
        for step in range(len(groups)):
            last = groups[step, 3] >> 4 & 0x0800_0800 | groups[step, 3] & 0x07FF_07FF
            for i in range(3):
                panel[step, i * PANEL + lane] = groups[step, i] | (last >> 4 * i & 0xF_000F) << 11
