"""The gate of a SwiGLU layer, in one kernel."""

from functools import partial
from typing import Any
from weakref import proxy

import numpy as np
import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from sv_backend.runtimes.pytorch.cpu import tape
from sv_backend.runtimes.pytorch.cpu.exponential import exp
from sv_backend.runtimes.pytorch.cpu.jit import compiled
from sv_backend.runtimes.pytorch.fused_ops import FusedOp


def _gate(gates: np.ndarray, ups: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        # No copies: these only tell Numba that the rows are contiguous, so that it vectorises.
        gate, up = np.ascontiguousarray(gates[row]), np.ascontiguousarray(ups[row])
        result = out[row]
        for i in range(len(result)):
            small = exp(-abs(gate[i]))
            sigmoid = (small if gate[i] < 0 else np.float32(1)) / (np.float32(1) + small)
            result[i] = gate[i] * sigmoid * up[i]


_kernel = compiled(
    _gate, "void(f4[:, :], f4[:, :], f4[:, ::1])", fastmath={"contract"}, error_model="numpy"
)


def _forward(mlp: Any, x: Tensor) -> Tensor:
    gates, ups = mlp.gate_proj(x).numpy(), mlp.up_proj(x).numpy()
    out = tape.empty(gates.shape)
    tape.launch(_kernel(), gates[0], ups[0], out[0])
    result: Tensor = mlp.down_proj(torch.from_numpy(out))
    return result


def fused_gates(model: nn.Module) -> FusedOp:
    return {
        module: partial(_forward, proxy(module))  # a reference cycle would delay freeing weights
        for module in model.modules()
        if hasattr(module, "gate_proj") and isinstance(module.act_fn, SiLUActivation)
    }
