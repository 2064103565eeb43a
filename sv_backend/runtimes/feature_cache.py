"""Joins a tapped target to its EAGLE-3 head, through features paged by the same block ids.

A feature lives as long as its token's keys and values do. So a shared prefix brings its features
along, and the head can catch up at any time.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sv_backend.batch import Batch
from sv_backend.config import Role
from sv_backend.runtimes.base import Runtime, lazy_zeros
from sv_backend.runtimes.device import upload

_NO_FEATURE = -1  # a spare cell of zeros, which stands before every first token


class TappedRuntime:
    """The target, which stores the feature of every token that it reads."""

    def __init__(self, inner: Runtime) -> None:
        self._inner, self.device, info = inner, inner.device, inner.info
        extra = info.block_size * info.feature_size * info.feature_dtype.itemsize
        self.info = replace(info, block_bytes=info.block_bytes + extra, max_tree_nodes=0)

    def allocate(self, blocks: int) -> None:
        self._inner.allocate(blocks)
        shape = blocks * self.info.block_size + 1, self.info.feature_size
        self._store = lazy_zeros(shape, self.info.feature_dtype, self.device)

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Tensor:
        features = torch.zeros(len(batch.tokens), self.info.feature_size, device=self.device)
        logits = self._inner.forward(replace(batch, features=features))
        self.write(batch.kv_indices(self.info.block_size), features)
        return logits

    def write(self, cells: np.ndarray, features: Tensor) -> None:
        self._store[upload(cells, self.device)] = features.to(self._store.dtype)

    def preceding(self, batch: Batch) -> Tensor:
        """The feature of the token before each of the batch's."""
        before = batch.layout[1] - 1
        cells = np.where(before >= 0, batch.kv_indices(self.info.block_size, before), _NO_FEATURE)
        return self._store[upload(cells, self.device)].float()


class HeadRuntime:
    """The head. Where it is asked for logits, it stores its guess at the feature for its next
    pass. The target has yet to read those positions, and writes the true feature when it does."""

    def __init__(self, inner: Runtime, target: TappedRuntime) -> None:
        self._inner, self.target = inner, target
        self.device, self.info = inner.device, replace(inner.info, kind="head", max_tree_nodes=0)

    def allocate(self, blocks: int) -> None:
        self._inner.allocate(blocks)

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Tensor:
        features, rows = self.target.preceding(batch), batch.logit_rows
        logits = self._inner.forward(replace(batch, features=features))
        cells = batch.kv_indices(self.target.info.block_size)[rows]
        self.target.write(cells, features[upload(rows, self.device)])
        return logits


def join_head(runtimes: dict[Role, Runtime]) -> dict[Role, Runtime]:
    """The same runtimes, but if the draft is a head, it and the target share features."""
    if "draft" not in runtimes or not runtimes["draft"].info.feature_size:
        return runtimes
    target = TappedRuntime(runtimes["target"])
    return runtimes | {"target": target, "draft": HeadRuntime(runtimes["draft"], target)}
