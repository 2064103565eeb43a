"""The weights that `sv companion` changes, and rounding them to a few bits."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_GROUP = 64  # neighbouring inputs that share a scale and an offset


def inner_layers(model: Any) -> list[Any]:
    """Every linear layer but the output head, which is often the embedding table too."""
    head = model.get_output_embeddings()
    return [m for m in model.modules() if isinstance(m, nn.Linear | Conv1D) and m is not head]


def quantize(model: Any, bits: int) -> None:
    """Round in place. The values stay in the checkpoint's type, so every runtime can load them."""
    for layer in inner_layers(model):
        weight = layer.weight.data = layer.weight.data.clone()  # the original maps the checkpoint
        for group in (weight.T if isinstance(layer, Conv1D) else weight).split(_GROUP, 1):
            group.copy_(_round_to_levels(group.float(), 2**bits))


def _round_to_levels(rows: Tensor, levels: int) -> Tensor:
    low, high = torch.aminmax(rows, dim=1, keepdim=True)
    step = ((high - low) / (levels - 1)).clamp(min=1e-30)
    return low + ((rows - low) / step).round() * step
