"""These tests run on a GPU if there is one, and otherwise under the Triton interpreter."""

import pytest
import torch

from sv_backend import loading
from sv_backend.runtimes.pytorch.cuda.runtime import CudaRuntime

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


def cuda_runtime(checkpoint, dtype="float32", device=DEVICE, max_tokens=24):
    return CudaRuntime(checkpoint.load(dtype).to(device), checkpoint.max_len, max_tokens)


@pytest.fixture(scope="module")
def cuda_path():
    """Makes `load_models` take the CUDA runtime, whatever the device."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "load", cuda_runtime)
        yield
