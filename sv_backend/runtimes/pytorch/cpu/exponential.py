"""The exponential, in a form that vectorises as libm's does not."""

import numpy as np

from sv_backend.runtimes.pytorch.cpu.jit import kernel

_F = np.float32


@kernel(fastmath={"contract"}, inline="always")
def exp(x: np.float32) -> np.float32:
    """For x <= 0, to float32 precision; 0 where that would be subnormal."""
    n = np.rint(x * _F(1.4426950408889634))
    r = x - n * _F(0.693359375) + n * _F(2.1219444005469057e-4)  # ln 2 in two parts
    tail = _F(1 / 24) + r * (_F(1 / 120) + r * (_F(1 / 720) + r * _F(1 / 5040)))
    series = _F(1) + r * (_F(1) + r * (_F(1 / 2) + r * (_F(1 / 6) + r * tail)))
    power: np.float32 = np.int32((np.int32(n) + 127) << 23).view(np.float32)
    return _F(0) if x < _F(-87) else series * power
