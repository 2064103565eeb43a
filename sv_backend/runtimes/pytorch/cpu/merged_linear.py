"""Projections of one input, computed as one GEMM."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

GROUPS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def stack(modules: list[Any]) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of the merged layer."""
    bias = None if modules[0].bias is None else torch.cat([m.bias for m in modules]).float()
    weights = [module.weight for module in modules]
    # NumPy asks for huge pages. With PyTorch's small ones, page faults take longer than the copy.
    memory = torch.from_numpy(np.empty(sum(weight.nbytes for weight in weights), np.uint8))
    return torch.cat(weights, out=memory.view(weights[0].dtype).view(-1, weights[0].shape[1])), bias


def split(linear: nn.Module, widths: list[int]) -> list[nn.Module]:
    """Stand-ins for the separate projections: the first to see an input computes them all."""
    pending: dict[int, tuple[Tensor, Tensor]] = {}
    return [_Part(linear, widths, index, pending) for index in range(len(widths))]


class _Part(nn.Module):
    def __init__(
        self,
        linear: nn.Module,
        widths: list[int],
        index: int,
        pending: dict[int, tuple[Tensor, Tensor]],  # each part's input and result, until taken
    ) -> None:
        super().__init__()
        self.linear = linear
        self._widths, self._index, self._pending = widths, index, pending

    def forward(self, x: Tensor) -> Tensor:
        if self._pending.get(self._index, [None])[0] is not x:
            parts = self.linear(x).split(self._widths, -1)
            self._pending.update((index, (x, part)) for index, part in enumerate(parts))
        return self._pending.pop(self._index)[1]

    __call__ = forward
