"""The PyTorch runtime on a GPU: passes are padded to a bucket and replayed from graphs."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sv_backend.batch import Batch
from sv_backend.round import staged, upload
from sv_backend.runtimes.pytorch.attention import Geometry
from sv_backend.runtimes.pytorch.cuda.cache import CudaCache
from sv_backend.runtimes.pytorch.cuda.graphs import Capturer, token_buckets
from sv_backend.runtimes.pytorch.cuda.norm import FusedRMSNorm
from sv_backend.runtimes.pytorch.cuda.selfcheck import SelfCheck
from sv_backend.runtimes.pytorch.cuda.tables import fixed_cells, pack, unpack
from sv_backend.runtimes.pytorch.norms import replace_norms
from sv_backend.runtimes.pytorch.packed import PackedModel

_MAX_GRAPH_TOKENS = 1536  # a longer pass keeps the GPU busy for longer than its launches take
_STATIC_BLOCK_IDS = 2**20


class CudaRuntime:
    """`model` is stock, and already on the device."""

    def __init__(self, model: Any, max_len: int, max_tokens: int) -> None:
        self.device = device = model.device
        self._check = SelfCheck(model, max_len)
        self._cache = CudaCache(Geometry.of(model.config, model.dtype), device)
        replace_norms(model, FusedRMSNorm)
        self._model = PackedModel(model)
        buckets = token_buckets(min(max_tokens, _MAX_GRAPH_TOKENS))
        self.spec = replace(self._model.spec(self._cache, max_len, max_tokens), buckets=buckets)

        # What the graphs read and write.
        self._ids = torch.zeros(buckets[-1], dtype=torch.int64, device=device)
        self._tables = self._ids.new_zeros(fixed_cells(buckets[-1]) + _STATIC_BLOCK_IDS).int()
        self._logits = self._ids.new_empty(buckets[-1], self.spec.vocab_size, dtype=model.dtype)
        self._graphs: dict[int, Callable[[], None]] = {}

    @torch.inference_mode()
    def allocate(self, blocks: int) -> None:
        self._cache.allocate(blocks)
        with torch.cuda.device_of(self._ids):
            capturer, zero = Capturer(self.device), np.zeros(1, np.int64)
            one_token = Batch(self._ids[:1], zero, zero + 1, zero[None], zero)
            for size in reversed(self.spec.buckets):  # the largest sizes the shared pool
                self._stage(pack(one_token, size, self._cache.tile_tokens))
                self._graphs[size] = capturer.capture(partial(self._padded_pass, size))
        self._check.run(self, blocks)

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Tensor:
        tokens, rows, buckets = len(batch.tokens), len(batch.logit_rows), self.spec.buckets
        size = buckets[bisect_left(buckets, tokens)] if tokens <= buckets[-1] else tokens
        packed = pack(batch, size, self._cache.tile_tokens)
        with torch.cuda.device_of(self._ids):
            if size in self._graphs and len(packed) <= len(self._tables):
                self._ids[:tokens] = batch.tokens  # the rest are valid ids of earlier passes
                self._stage(packed)
                self._graphs[size]()
                return self._logits[:rows].to(torch.float32, copy=True)
            ids = torch.nn.functional.pad(batch.tokens, (0, size - tokens))
            return self._pass(ids, upload(packed, self.device), rows).float()

    def _stage(self, packed: np.ndarray) -> None:
        self._tables[: len(packed)].copy_(staged(packed, self.device), non_blocking=True)

    def _padded_pass(self, size: int) -> None:
        self._logits[:size] = self._pass(self._ids[:size], self._tables, size)

    def _pass(self, ids: Tensor, packed: Tensor, rows: int) -> Tensor:
        tables = unpack(packed, len(ids))
        positions, wanted = tables.positions.long(), tables.logit_rows[:rows].long()
        return self._model(ids, positions, wanted, self._cache.bind(tables))
