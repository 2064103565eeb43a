"""Runs a compiled engine on torch tensors, which it binds by address."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from sv_backend.runtimes.device import upload

Tensors = Mapping[str, Tensor]

ALIGNMENT = 256  # bytes; TensorRT asks this of every address on the device


class Session(ABC):
    device: torch.device

    def __init__(self) -> None:
        self._bound: dict[int, dict[str, tuple[int, torch.Size]]] = defaultdict(dict)

    def run(self, inputs: Tensors, outputs: Tensors, profile: int = 0) -> None:
        """Fill `outputs`. All tensors are contiguous; an output may be one of the inputs.

        On a GPU this only enqueues work, in the current stream's order: nothing is allocated,
        copied or waited for, so a call that has run once can be captured in a CUDA graph.
        """
        bound = self._bound[profile]
        for tensors, bind in ((inputs, self._bind_input), (outputs, self._bind_output)):
            for name, tensor in tensors.items():
                # Most are caches, which seldom move from one call to the next.
                if bound.get(name) != (binding := (tensor.data_ptr(), tensor.shape)):
                    bind(profile, name, tensor)
                    bound[name] = binding
        self._launch(profile)

    def upload(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        """The arrays as int32 tensors on the device, aligned, in one transfer."""
        step = ALIGNMENT // 4
        spans, size = [], 0
        for array in arrays.values():
            spans.append(slice(size, size + array.size))
            size += -(-array.size // step) * step
        host = np.zeros(size, np.int32)
        for span, array in zip(spans, arrays.values(), strict=True):
            host[span] = array.ravel()
        packed = upload(host, self.device)
        pairs = zip(spans, arrays.items(), strict=True)
        return {name: packed[span].view(array.shape) for span, (name, array) in pairs}

    @abstractmethod
    def _bind_input(self, profile: int, name: str, tensor: Tensor) -> None: ...

    @abstractmethod
    def _bind_output(self, profile: int, name: str, tensor: Tensor) -> None: ...

    @abstractmethod
    def _launch(self, profile: int) -> None: ...
