"""RMS normalisation in one call instead of seven."""

import numpy as np
import torch
from torch import Tensor

from sv_backend.runtimes.pytorch.cpu import tape
from sv_backend.runtimes.pytorch.cpu.jit import kernel


@kernel(fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")
def _normalise(x: np.ndarray, gain: np.ndarray, epsilon: float, out: np.ndarray) -> None:
    rows, results = x.reshape(-1, len(gain)), out.reshape(-1, len(gain))
    for index in range(len(rows)):
        row, result = rows[index], results[index]
        squares = np.float32(0)
        for i in range(len(row)):
            squares += row[i] * row[i]
        scale = np.float32(1 / np.sqrt(squares / len(row) + epsilon))
        for i in range(len(row)):
            result[i] = row[i] * scale * gain[i]


def rms_norm(gain: Tensor, epsilon: float, x: Tensor) -> Tensor:
    rows = x.contiguous().numpy()
    out = tape.empty(rows.shape)
    tape.launch(_normalise, rows, gain.numpy(), epsilon, out)
    return torch.from_numpy(out)
