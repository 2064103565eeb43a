"""The rotary position embedding in two calls instead of ten."""

import inspect
from functools import partial
from types import FunctionType
from weakref import proxy

import numpy as np
import torch
from torch import Tensor, nn

from sv_backend.errors import SetupError
from sv_backend.runtimes.pytorch.cpu import tape
from sv_backend.runtimes.pytorch.cpu.jit import compiled
from sv_backend.runtimes.pytorch.fused_ops import FusedOp

_STOCK = "apply_rotary_pos_emb"


def _rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, out: np.ndarray) -> None:
    """`x` is [T, heads, D]. With partial rotary, only as much of a head as `cos` is wide."""
    half = cos.shape[1] // 2
    for token in range(len(x)):
        heads, c, s = np.ascontiguousarray(x[token]), cos[token], sin[token]
        for head in range(len(heads)):
            a, b = heads[head], heads[head, half:]
            first, second = out[token, head], out[token, head, half:]
            for i in range(half):
                first[i] = a[i] * c[i] - b[i] * s[i]
            for i in range(half):
                second[i] = b[i] * c[i] + a[i] * s[i]
            for i in range(half, len(b)):
                second[i] = b[i]


_kernel = compiled(_rotate, "void(f4[:, :, :], f4[:, ::1], f4[:, ::1], f4[:, :, ::1])")


def _apply(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    if cos.shape[-1] > query.shape[-1]:  # the kernel has no bounds checks
        raise SetupError("The model's config rotates more than a head; set its share to 1 or less.")
    angles, results = (cos.contiguous().numpy()[0], sin.contiguous().numpy()[0]), []
    for heads in (query, key):
        x = heads.numpy()[0].swapaxes(0, 1)
        tape.launch(_kernel(), x, *angles, out := tape.empty(x.shape))
        results.append(torch.from_numpy(out.swapaxes(0, 1)[None]))
    return results


def fused_rotations(model: nn.Module) -> FusedOp:
    """Patching the module-level `apply_rotary_pos_emb` would change every model in the process.
    So each attention layer gets a copy of its `forward`, whose globals name our kernel instead."""
    forwards: FusedOp = {}
    for module in model.modules():
        stock = inspect.unwrap(type(module).forward)
        if _STOCK in stock.__code__.co_names:
            names = stock.__globals__ | {_STOCK: _apply}
            own = FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)
            forwards[module] = partial(own, proxy(module))  # a proxy, to make no reference cycle
    return forwards
