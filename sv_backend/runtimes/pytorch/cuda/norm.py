"""RMS normalisation in one kernel instead of seven."""

from typing import Any

from torch import Tensor, nn
from triton import next_power_of_2

from sv_backend.runtimes.pytorch.cuda import kernels
from sv_backend.runtimes.pytorch.norms import describe


class FusedRMSNorm(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self._gain, self._epsilon = describe(stock)

    def forward(self, x: Tensor) -> Tensor:
        x, width = x.contiguous(), len(self._gain)
        out = x.new_empty(x.shape)
        grid = (x.numel() // width,)
        kernels.rms_norm[grid](x, self._gain, out, self._epsilon, width, next_power_of_2(width))
        return out
