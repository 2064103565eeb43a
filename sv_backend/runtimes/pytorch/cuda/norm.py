"""RMS normalisation in one kernel instead of seven."""

from torch import Tensor
from triton import next_power_of_2

from sv_backend.runtimes.pytorch.cuda import kernels


def rms_norm(gain: Tensor, epsilon: float, x: Tensor) -> Tensor:
    x, width = x.contiguous(), len(gain)
    out = x.new_empty(x.shape)
    kernels.rms_norm[(x.numel() // width,)](x, gain, out, epsilon, width, next_power_of_2(width))
    return out
