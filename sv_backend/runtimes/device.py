"""Choosing a device, and getting arrays onto it."""

import numpy as np
import torch
from torch import Tensor

from sv_backend.errors import SetupError

# Vocabulary-wide work runs on this many elements at a time, which bounds its temporaries.
CHUNK_ELEMENTS = {"cpu": 2**19, "cuda": 2**24}


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """On the host, in memory that `device` can copy from without making the host wait."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


def resolve_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count()
    if name == "auto":
        name = "cuda" if gpus else "cpu"
    choices = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name not in choices:
        raise SetupError(f"device={name!r} is not available; use one of: {', '.join(choices)}.")
    return torch.device("cuda:0" if name == "cuda" else name)
