"""A transformers model driven on packed tokens: one sequence, with explicit position ids."""

from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from sv_backend.limits import MAX_TREE_NODES
from sv_backend.models import attention
from sv_backend.models.eagle.modules import Features
from sv_backend.models.early_exit import first_layers
from sv_backend.runtimes.base import RuntimeInfo


class PagedCache(Protocol):
    block_size: int
    block_bytes: int
    dtype: torch.dtype


class PackedModel:
    def __init__(self, model: Any) -> None:
        attention.install(model)
        self._model = model

    def info(self, cache: PagedCache, max_len: int, max_tokens: int) -> RuntimeInfo:
        config = self._model.config
        inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        return RuntimeInfo(
            vocab_size=config.vocab_size,
            max_len=max_len,
            max_tokens=max_tokens,
            block_size=cache.block_size,
            block_bytes=cache.block_bytes,
            workspace_bytes=4 * max_tokens * (4 * inner + 8 * config.hidden_size),
            feature_size=getattr(self._model, "feature_size", 0),
            feature_dtype=cache.dtype,
            weight_bytes=self._weight_bytes(),
            max_tree_nodes=MAX_TREE_NODES,
        )

    def exit(self, layers: int, info: RuntimeInfo) -> tuple["PackedModel", RuntimeInfo]:
        """The first layers of this model, which `info` describes, over the same cache."""
        own = replace(info, kind="exit", block_bytes=0, feature_size=0, weight_bytes=0)
        return PackedModel(first_layers(self._model, layers)), own

    def _weight_bytes(self) -> int:
        """Repacked weights are plain attributes, and tied ones count once."""
        held = (value for module in self._model.modules() for value in vars(module).values())
        tensors = {*self._model.parameters(), *(v for v in held if isinstance(v, Tensor))}
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    def __call__(
        self,
        attend: attention.Attend,
        ids: Tensor,
        position_ids: Tensor,
        logit_rows: Tensor,
        features: Tensor | None = None,
    ) -> Tensor:
        """Logits [R, V] at `logit_rows`, in the model's dtype. `features` is as in a `Batch`."""
        carried = None if features is None else Features(features[None])
        output = self._model(
            input_ids=ids[None],
            position_ids=position_ids[None],
            logits_to_keep=logit_rows,
            use_cache=False,
            attend=attend,
            features=carried,
        )
        if features is not None and carried:
            features.copy_(carried.made[0])
        logits: Tensor = output.logits[0]
        return logits
