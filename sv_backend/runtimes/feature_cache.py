"""Joins a tapped target to its EAGLE-3 head, through features paged by the same block ids.

A feature lives as long as its token's keys and values do. So a shared prefix brings its features
along, and the head can catch up at any time.
"""

from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from sv_backend.batch import Batch, TreeMask
from sv_backend.config import Role
from sv_backend.models.attention import ancestor_depths
from sv_backend.runtimes.base import Runtime, SupportsTreeMask, lazy_zeros
from sv_backend.runtimes.device import upload

_NO_FEATURE = -1  # the index of an extra row of zeros, for a token that has none before it


class TappedRuntime:
    """The target, which stores the feature of every token that it is fed, by KV index."""

    def __init__(self, inner: Runtime) -> None:
        self._inner, self.device, info = inner, inner.device, inner.info
        extra = info.block_size * info.feature_size * info.feature_dtype.itemsize
        self.info = replace(info, block_bytes=info.block_bytes + extra)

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

    @torch.inference_mode()
    def copy_kv(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """The features move too."""
        cast(SupportsTreeMask, self._inner).copy_kv(sources, targets)
        self.write(targets, self._store[upload(sources, self.device)])

    def write(self, kv_indices: np.ndarray, features: Tensor) -> None:
        self._store[upload(kv_indices, self.device)] = features.to(self._store.dtype)

    def parent_features(self, batch: Batch) -> Tensor:
        """For each token, the feature of the one before it: for a node, its parent."""
        if batch.tree is None:
            parents = upload(self._kv_indices(batch, batch.layout[1] - 1), self.device)
        else:
            parents = self._parents_in_tree(batch, batch.tree)
        return self._store[parents].float()

    def _parents_in_tree(self, batch: Batch, tree: TreeMask) -> Tensor:
        """Only the device knows a node's parent. So the host uploads the KV indices of all its
        candidates, the root and then the nodes before it, and the device gathers one."""
        cache_positions = batch.layout[1]
        nodes = int((cache_positions - tree.prefix_lens).max()) + 1
        # [1 + nodes, T]. Outside a tree, each candidate is the token before.
        offsets = np.arange(1 + nodes)[:, None]
        candidates = np.minimum(tree.prefix_lens - 1 + offsets, cache_positions - 1)
        kv_indices = upload(self._kv_indices(batch, candidates), self.device)
        # The parent is the deepest ancestor but for the node itself; with none, the root.
        depths = ancestor_depths(tree.ancestors)
        is_above = depths < depths.amax(1, keepdim=True)
        depth, parent = (depths * is_above).max(1)
        return kv_indices.gather(0, ((parent + 1) * (depth > 0))[None])[0]

    def _kv_indices(self, batch: Batch, cache_positions: np.ndarray) -> np.ndarray:
        kv_indices = batch.kv_indices(self.info.block_size, cache_positions)
        return np.where(cache_positions >= 0, kv_indices, _NO_FEATURE)


class HeadRuntime:
    """The head. Where it is asked for logits, it stores its guess at the feature, which the token's
    children take in a later call. The target overwrites the guess when it is fed that position."""

    def __init__(self, inner: Runtime, target: TappedRuntime) -> None:
        self._inner, self.target = inner, target
        self.device, self.info = inner.device, replace(inner.info, kind="head")

    def allocate(self, blocks: int) -> None:
        self._inner.allocate(blocks)

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Tensor:
        features, rows = self.target.parent_features(batch), batch.logit_rows
        logits = self._inner.forward(replace(batch, features=features))
        kv_indices = batch.kv_indices(self.target.info.block_size)[rows]
        self.target.write(kv_indices, features[upload(rows, self.device)])
        return logits

    def copy_kv(self, sources: np.ndarray, targets: np.ndarray) -> None:
        cast(SupportsTreeMask, self._inner).copy_kv(sources, targets)


def join_head(runtimes: dict[Role, Runtime]) -> dict[Role, Runtime]:
    """The same runtimes, but if the draft is a head, it and the target share features."""
    if "draft" not in runtimes or not runtimes["draft"].info.feature_size:
        return runtimes
    target = TappedRuntime(runtimes["target"])
    return runtimes | {"target": target, "draft": HeadRuntime(runtimes["draft"], target)}
