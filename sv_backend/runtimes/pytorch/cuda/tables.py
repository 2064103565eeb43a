"""A batch's indices as one int32 array, so that a pass needs a single upload.

For a pass padded to `size` tokens, the array holds: position ids, prefix lengths, KV indices and
logit rows (`size` each), then `size` tiles, then the block tables end to end. A tile is five
numbers: how many tokens it has (0 if unused), where its request's tokens begin in the batch, its
first token's offset among those, the request's cached length, and where its block table begins.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from sv_backend.batch import Batch, ragged

BLOCK = 32
_COLUMNS, _TILE_FIELDS = 4, 5

Array = TypeVar("Array", np.ndarray, Tensor)


class Tables(NamedTuple, Generic[Array]):
    position_ids: Array
    prefix_lens: Array
    kv_indices: Array
    logit_rows: Array
    tiles: Array
    blocks: Array


def fixed_length(size: int) -> int:
    """Of the array, up to the block tables."""
    return (_COLUMNS + _TILE_FIELDS) * _aligned(size)


def unpack(packed: Array, size: int) -> Tables[Array]:
    step = _aligned(size)
    columns: list[Array] = [packed[i * step : i * step + size] for i in range(_COLUMNS)]
    tiles = packed[_COLUMNS * step : _COLUMNS * step + _TILE_FIELDS * size]
    return Tables._make([*columns, tiles, packed[fixed_length(size) :]])


def pack(batch: Batch, size: int, tile_tokens: int) -> np.ndarray:
    tokens = len(batch.tokens)
    used = -(-(batch.starts + batch.counts) // BLOCK)
    packed = np.zeros(fixed_length(size) + used.sum(), np.int32)
    tables = unpack(packed, size)

    tables.position_ids[:tokens] = batch.position_ids
    tables.prefix_lens[:tokens] = batch.prefix_lens
    tables.kv_indices[:] = -1
    tables.kv_indices[:tokens] = batch.kv_indices(BLOCK)
    tables.logit_rows[: len(batch.logit_rows)] = batch.logit_rows
    tables.blocks[:] = batch.blocks[ragged(used)]

    bases = np.cumsum(batch.counts) - batch.counts
    request, index = ragged(-(-batch.counts // tile_tokens))
    offsets = index * tile_tokens
    counts = np.minimum(batch.counts[request] - offsets, tile_tokens)
    rest = batch.starts[request], (np.cumsum(used) - used)[request]
    tables.tiles.reshape(-1, _TILE_FIELDS)[: len(request)] = np.stack(
        [counts, bases[request], offsets, *rest], 1
    )

    return packed


def _aligned(size: int) -> int:
    """Triton compiles again for a pointer that is not a multiple of 16 bytes."""
    return size + -size % 4
