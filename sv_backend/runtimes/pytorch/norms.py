"""Finds a model's RMS norms, so that each device can replace them with its fused kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sv_backend.runtimes.pytorch.fused_ops import FusedOp

FUSED_NORM = "the fused norm"


def fused_norms(model: nn.Module, kernel: Callable[[Tensor, float, Tensor], Tensor]) -> FusedOp:
    """`kernel` takes the float32 gain, epsilon and the input."""
    norms = [module for module in model.modules() if type(module).__name__.endswith("RMSNorm")]
    return {norm: partial(kernel, *_describe(norm)) for norm in norms}


def _describe(norm: Any) -> tuple[Tensor, float]:
    # Families differ in what multiplies the result (w, or 1 + w), so ask the module: this input
    # is large enough that epsilon vanishes and it normalises to exactly one.
    gain = norm(torch.full(norm.weight.shape, 2.0**20, device=norm.weight.device))
    return gain, float(getattr(norm, "variance_epsilon", None) or norm.eps)
