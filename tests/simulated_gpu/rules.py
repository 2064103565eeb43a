"""What the parts of the simulated GPU share: its error, and how to find device tensors."""

import os
import sys

import torch
from torch import Tensor

CUDA = torch.device("cuda:0")

_LIBRARIES = tuple(map(os.path.dirname, (__file__, torch.__file__)))
_LIBRARIES += (os.path.dirname(os.__file__) + "/contextlib",)


class CudaRuleError(RuntimeError):
    """A GPU would have refused this."""


def site():
    """The line that called into PyTorch."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list | dict):
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found


def allocation_of(tensor):
    """A device tensor is a CPU tensor whose storage carries an `Allocation`."""
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "allocation", None)


def layout_of(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()
