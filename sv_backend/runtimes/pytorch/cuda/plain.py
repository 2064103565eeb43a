"""Paged attention in plain PyTorch, for a GPU on which our kernels fail. It is slow."""

import torch
from torch import Tensor

from sv_backend.batch import Batch
from sv_backend.models.attention import Layer, ancestor_depths, tree_key_positions
from sv_backend.runtimes.device import upload
from sv_backend.runtimes.pytorch.cuda.tables import BLOCK

_QUERIES = 64  # at a time, which bounds the scores' memory


def attend(
    pool: Tensor, batch: Batch, layer: Layer, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """With the first two arguments bound, an `Attend`. Tokens past the batch's are padding."""
    device, (keys, values) = pool.device, pool[layer.index]
    kv_indices, position_ids, prefix_lens = (
        upload(array, device)
        for array in (batch.kv_indices(BLOCK), batch.position_ids, batch.prefix_lens)
    )
    depths = None if batch.tree is None else ancestor_depths(batch.tree.ancestors)
    for cache, new in ((keys, key), (values, value)):
        cache[kv_indices] = new[0, :, : len(kv_indices)].transpose(0, 1)
    queries = query[0].unflatten(0, (keys.shape[1], -1)).float()  # [kv heads, group, T, D]
    out, first = torch.zeros_like(queries), 0
    for start, count, blocks in zip(batch.starts, batch.counts, batch.blocks, strict=True):
        cache_positions = torch.arange(start + count, device=device)
        table = upload(blocks, device).long()
        at = table[cache_positions // BLOCK] * BLOCK + cache_positions % BLOCK
        k, v = keys[at].float(), values[at].float()
        for low in range(first, first + count, _QUERIES):
            own = slice(low, min(low + _QUERIES, first + count))
            scores = torch.einsum("hgtd,chd->hgtc", queries[:, :, own], k) * layer.scale
            if layer.softcap:
                scores = layer.softcap * torch.tanh(scores / layer.softcap)
            key_positions = cache_positions
            if depths is not None:
                key_positions = tree_key_positions(prefix_lens[own], depths[own], cache_positions)
            visible = layer.mask(position_ids[own, None], key_positions)
            weights = scores.masked_fill(~visible, -torch.inf).softmax(3)
            out[:, :, own] = torch.einsum("hgtc,chd->hgtd", weights, v)
        first += count
    return out.flatten(0, 1).transpose(0, 1)[None].to(query.dtype).contiguous()
