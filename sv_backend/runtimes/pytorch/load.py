"""From a checkpoint to a PyTorch runtime, tuned for its device."""

import torch

from sv_backend.runtimes.checkpoint import Checkpoint
from sv_backend.runtimes.pytorch.attention import Geometry
from sv_backend.runtimes.pytorch.gathered import GatheredCache
from sv_backend.runtimes.pytorch.runtime import TorchRuntime


def load(checkpoint: Checkpoint, dtype: str, device: torch.device, max_tokens: int) -> TorchRuntime:
    model = checkpoint.load(dtype)
    geometry = Geometry.of(model.config, model.dtype)
    if device.type == "cpu":
        # Imported here, so that a GPU host does not wait for Numba.
        from sv_backend.runtimes.pytorch.cpu.cache import CpuCache
        from sv_backend.runtimes.pytorch.cpu.convert import choose_linear, convert
        from sv_backend.runtimes.pytorch.cpu.runtime import CpuRuntime

        convert(model, choose_linear(checkpoint.role, model.dtype, may_round=dtype == "auto"))
        return CpuRuntime(model, CpuCache(geometry), checkpoint.max_len, max_tokens)
    cache = GatheredCache(geometry, device)
    return TorchRuntime(model.to(device), cache, device, checkpoint.max_len, max_tokens)
