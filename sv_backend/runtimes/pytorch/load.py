"""From a checkpoint to a PyTorch runtime, tuned for its device."""

import torch

from sv_backend.runtimes.base import Runtime
from sv_backend.runtimes.checkpoint import Checkpoint


def load(checkpoint: Checkpoint, dtype: str, device: torch.device, max_tokens: int) -> Runtime:
    model = checkpoint.load(dtype)
    # Imported here, so that a GPU host does not need Numba, nor a CPU host Triton's compiler.
    if device.type == "cuda":
        from sv_backend.runtimes.pytorch.cuda.runtime import CudaRuntime

        return CudaRuntime(model.to(device), checkpoint.max_len, max_tokens)
    from sv_backend.runtimes.pytorch.cpu.convert import choose_linear
    from sv_backend.runtimes.pytorch.cpu.runtime import CpuRuntime

    linear = choose_linear(checkpoint.role, model.dtype, may_round=dtype == "auto")
    return CpuRuntime(model, linear, checkpoint.max_len, max_tokens)
