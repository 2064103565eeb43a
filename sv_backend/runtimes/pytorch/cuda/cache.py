"""The paged KV cache on a GPU, and the launches of its attention kernels."""

from functools import partial

import torch
from torch import Tensor
from triton import next_power_of_2

from sv_backend.batch import Batch
from sv_backend.models.attention import Attend, Geometry, Layer
from sv_backend.runtimes.pytorch.cuda import kernels, plain
from sv_backend.runtimes.pytorch.cuda.tables import BLOCK, Tables


class CudaCache:
    block_size = BLOCK

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self._geometry = g = geometry
        self._device = device
        self.dtype = g.dtype
        self.block_bytes = 2 * g.layers * BLOCK * g.kv_heads * g.head_size * g.dtype.itemsize
        self._group = g.heads // g.kv_heads
        self._rows = max(32, next_power_of_2(self._group))
        self.tile_tokens = self._rows // self._group
        self.use_kernels = True

    def allocate(self, blocks: int) -> None:
        g = self._geometry
        shape = g.layers, 2, blocks * BLOCK, g.kv_heads, g.head_size
        self._pool = torch.zeros(shape, dtype=g.dtype, device=self._device)

    def copy_kv(self, sources: Tensor, targets: Tensor) -> None:
        self._pool[:, :, targets] = self._pool[:, :, sources]

    def bind(self, batch: Batch, tables: Tables[Tensor], ancestors: Tensor) -> Attend:
        """The kernels read only `tables`, which describe the batch on the device, and the
        `ancestors` of those tokens that the tables show to be nodes of a tree."""
        if self.use_kernels:
            return partial(self._attend, tables, ancestors)
        return partial(plain.attend, self._pool, batch)

    def constants(self, layer: Layer) -> dict[str, float]:
        """The compile-time arguments of the kernels."""
        g = self._geometry
        padded = max(16, next_power_of_2(g.head_size))
        return {
            "WINDOW": layer.window,
            "SOFTCAP": layer.softcap,
            "SKIP": layer.skip,
            "KV_HEADS": g.kv_heads,
            "GROUP": self._group,
            "D": g.head_size,
            "D_PADDED": padded,
            "BLOCK": BLOCK,
            "ROWS": self._rows,
            # 16 KiB of keys at a time, which leaves any recent GPU enough shared memory.
            "KEYS": min(max(2**14 // (padded * g.dtype.itemsize), 16), 64),
        }

    def _attend(
        self,
        tables: Tables[Tensor],
        ancestors: Tensor,
        layer: Layer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor:
        query, key, value = (t if t.stride(3) == 1 else t.contiguous() for t in (query, key, value))
        _, heads, tokens, size = query.shape
        keys, values = self._pool[layer.index]
        constants, grid = self.constants(layer), (tokens, self._geometry.kv_heads)
        kernels.store[grid](
            *(key, value, keys, values, tables.kv_indices),
            *(key.stride()[1:3] + value.stride()[1:3]),
            **{name: constants[name] for name in ("KV_HEADS", "D", "D_PADDED")},
            num_warps=1,
        )
        out = query.new_empty(1, tokens, heads, size)  # rows of padding stay unwritten
        kernels.attend[grid](
            *(query, keys, values, out, tables.tiles, tables.position_ids, tables.prefix_lens),
            *(ancestors, tables.blocks, *query.stride()[1:3], layer.scale),
            **constants,
            num_stages=2,
        )
        return out
