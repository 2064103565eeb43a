"""The hook through which transformers' attention layers reach our cache."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

_NAME = "sv_backend"


@dataclass(frozen=True)
class Geometry:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype) -> "Geometry":
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        return cls(config.num_hidden_layers, heads, kv_heads, head_size, dtype)


@dataclass(frozen=True)
class Layer:
    index: int
    scale: float
    window: int  # a token sees this many positions, its own included; 0 for all
    softcap: float  # 0 for none
    skip: int = 0  # this many leading positions are seen only by themselves

    def mask(self, positions: Tensor, cells: Tensor) -> Tensor:
        """Whether a token at each position sees each cell. The two are broadcast."""
        distance = positions - cells
        seen = distance >= 0
        if self.window:
            seen = seen & (distance < self.window)
        if self.skip:
            seen = seen & ((cells >= self.skip) | (distance == 0))
        return seen


class Attend(Protocol):
    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Store the new keys and values, then attend: [1, heads, T, D] in, [1, T, heads, D] out."""


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,  # transformers builds none for a name that has no mask function
    *,
    attend: Attend,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer = Layer(module.layer_idx, scaling, sliding_window or 0, softcap or 0.0)
    return attend(layer, query, key, value), None


AttentionInterface.register(_NAME, _attention)


def install(model: Any) -> None:
    """Send the model's attention through the `attend` keyword of its forward pass."""
    model.set_attn_implementation(_NAME)

    # These kinds switch frequencies only past our model length, by a branch on a tensor that can
    # be neither traced nor captured. Their first frequencies stay in place.
    def fixed(kind: str) -> str:
        return "default" if kind in ("dynamic", "longrope") else kind

    for module in model.modules():
        if isinstance(kinds := getattr(module, "rope_type", None), dict):  # one per layer type
            module.rope_type = {layers: fixed(kind) for layers, kind in kinds.items()}
        elif kinds:
            module.rope_type = fixed(kinds)
