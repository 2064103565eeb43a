"""Finds a model's RMS norms, so that each device can put its own kernel in their place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def replace_norms(model: nn.Module, fused: Callable[[Any], nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, module in list(parent.named_children()):
            if type(module).__name__.endswith("RMSNorm"):
                setattr(parent, name, fused(module))


def describe(norm: Any) -> tuple[Tensor, float]:
    """The float32 gain, and epsilon."""
    # Families differ in what multiplies the result (w, or 1 + w), so ask the module: this input
    # is large enough that epsilon vanishes and it normalises to exactly one.
    gain = norm(torch.full(norm.weight.shape, 2.0**20, device=norm.weight.device))
    return gain, float(getattr(norm, "variance_epsilon", None) or norm.eps)
