"""Paged attention in plain PyTorch, for any device. It gathers each request's pages first."""

import numpy as np
import torch
from torch import Tensor

from sv_backend.batch import Batch
from sv_backend.runtimes.pytorch.attention import Attend, Geometry, Layer


class GatheredCache:
    block_size = 32

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self._geometry = g = geometry
        self._device = device
        self.block_bytes = 2 * g.layers * g.kv_heads * g.head_size * g.dtype.itemsize
        self.block_bytes *= self.block_size

    def allocate(self, blocks: int) -> None:
        g = self._geometry
        shape = g.layers, 2, blocks * self.block_size, g.kv_heads, g.head_size
        self._pool = torch.zeros(shape, dtype=g.dtype, device=self._device)

    def bind(self, batch: Batch) -> Attend:
        size = self.block_size
        cells = []  # per request, where each of its positions lives
        for blocks, end in zip(batch.blocks, batch.starts + batch.counts, strict=True):
            at = np.arange(end)
            cells.append(torch.from_numpy(blocks[at // size] * size + at % size).to(self._device))
        counts = batch.counts.tolist()
        homes = torch.cat([c[-count:] for c, count in zip(cells, counts, strict=True)])

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            pool = self._pool[layer.index]
            pool[:, homes] = torch.cat([key, value]).transpose(1, 2).to(pool.dtype)
            requests = zip(query[0].split(counts, 1), cells, strict=True)
            outputs = [_attend(layer, q, *pool[:, c].transpose(1, 2)) for q, c in requests]
            return torch.cat(outputs, 1).transpose(0, 1)[None].to(query.dtype)

        return attend


def _attend(layer: Layer, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """One request: its last Q queries [heads, Q, D] over all its keys [kv_heads, L, D]."""
    grouped = query.unflatten(0, (len(keys), -1)).float()
    scores = grouped @ keys[:, None].float().mT * layer.scale
    if layer.softcap:
        scores = layer.softcap * torch.tanh(scores / layer.softcap)
    positions = torch.arange(keys.shape[1], device=keys.device)
    distance = positions[-query.shape[1] :, None] - positions
    hidden = (distance < 0) | (distance >= (layer.window or len(positions)))
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    output: Tensor = (weights @ values[:, None].float()).flatten(0, 1)
    return output
