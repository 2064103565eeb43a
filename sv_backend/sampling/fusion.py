"""Vocabulary-wide arithmetic is written once, in PyTorch. On a GPU it is compiled, which fuses
each function into a few passes over memory; on a CPU its chunks stay in cache as they are."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def on_accelerator(tensor: torch.Tensor) -> bool:
    """Where reading a value would stall the host. The tests replace this to take that path."""
    return tensor.is_cuda


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


def fused(function: Function) -> Function:
    """For a function of tensors only, the first of which says where it runs."""

    @wraps(function)
    def dispatch(first: torch.Tensor, *rest: Any) -> Any:
        return (compiled(function) if on_accelerator(first) else function)(first, *rest)

    return cast(Function, dispatch)
