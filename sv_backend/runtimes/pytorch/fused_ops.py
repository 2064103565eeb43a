"""Fused kernels stand in for the `forward` of stock modules, and can be switched off again."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

FusedOp = dict[nn.Module, Callable[..., Any]]  # one kernel's replacement for each module


def apply(fused_ops: Mapping[str, FusedOp], enabled: Collection[str]) -> None:
    for name, forwards in fused_ops.items():
        for module, forward in forwards.items():
            if name in enabled:
                module.forward = forward
            else:
                vars(module).pop("forward", None)
