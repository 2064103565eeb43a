"""A batch's indices as one int32 array, so that a pass needs a single upload.

For `size` token places, the array holds: positions, homes and logit rows (`size` each), then
`size` tiles, then the block tables end to end. A tile is five numbers: how many tokens
it has (0 if spare), where its request's tokens begin in the batch, its first token's offset among
those, the request's cached length, and where its block table begins.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from sv_backend.batch import Batch, ragged

BLOCK = 32

Array = TypeVar("Array", np.ndarray, Tensor)


class Tables(NamedTuple, Generic[Array]):
    positions: Array
    kv_indices: Array
    logit_rows: Array
    tiles: Array
    blocks: Array


def fixed_cells(size: int) -> int:
    return 8 * _aligned(size)


def unpack(packed: Array, size: int) -> Tables[Array]:
    step = _aligned(size)
    columns = [packed[i * step : i * step + size] for i in range(3)]
    tiles, blocks = packed[3 * step : 3 * step + 5 * size], packed[8 * step :]
    return Tables(columns[0], columns[1], columns[2], tiles, blocks)


def pack(batch: Batch, size: int, tile_tokens: int) -> np.ndarray:
    tokens = len(batch.tokens)
    used = -(-(batch.starts + batch.counts) // BLOCK)
    packed = np.zeros(fixed_cells(size) + used.sum(), np.int32)
    tables = unpack(packed, size)

    tables.positions[:tokens] = batch.position_ids
    tables.kv_indices[:] = -1
    tables.kv_indices[:tokens] = batch.kv_indices(BLOCK)
    tables.logit_rows[: len(batch.logit_rows)] = batch.logit_rows
    tables.blocks[:] = batch.blocks[ragged(used)]

    bases = np.cumsum(batch.counts) - batch.counts
    request, index = ragged(-(-batch.counts // tile_tokens))
    offsets = index * tile_tokens
    counts = np.minimum(batch.counts[request] - offsets, tile_tokens)
    rest = batch.starts[request], (np.cumsum(used) - used)[request]
    tables.tiles.reshape(-1, 5)[: len(request)] = np.stack(
        [counts, bases[request], offsets, *rest], 1
    )

    return packed


def _aligned(size: int) -> int:
    """Triton compiles again for a pointer that is not a multiple of 16 bytes."""
    return size + -size % 4
