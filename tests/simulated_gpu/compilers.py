"""Triton's kernels and `torch.compile`, with a count of what a GPU would have to compile."""

import re
from collections import Counter
from functools import cache, partial
from inspect import getsource

import torch
from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction

from tests.simulated_gpu.rules import CudaRuleError, allocation_of, tensors_in
from tests.simulated_gpu.streams import Access
from tests.simulated_gpu.twins import TWINS

_interpret, _compile = InterpretedFunction.run, torch.compile


class Compilers:
    def __init__(self, gpu):
        self.twins = dict(TWINS)  # a kernel with none runs in the interpreter
        self.compiled = Counter()  # by name
        self.ran_eagerly = Counter()  # compiled functions, when no variant fitted the call
        self._gpu, self._variants = gpu, set()

    def launch_kernel(self, kernel, *args, grid, warmup, **kwargs):
        gpu, name = self._gpu, kernel.fn.__name__
        if not all(map(allocation_of, tensors_in(args, kwargs))):
            raise CudaRuleError(f"{name}: a pointer argument cannot be accessed (cpu tensor?)")
        named = dict(zip(kernel.arg_names, args, strict=False))
        named |= {key: value for key, value in kwargs.items() if key in kernel.arg_names}
        run = partial(_interpret, kernel, grid=grid, warmup=warmup)
        run = partial(self.twins[name], grid) if name in self.twins else run

        def launch(_, named):
            touched, written = run(**named) or {}, _stored(kernel.fn)
            tensors = {key: value for key, value in named.items() if isinstance(value, Tensor)}
            return None, [
                Access.of(t, key in written, touched.get(key)) for key, t in tensors.items()
            ]

        with gpu.suspended():
            if (variant := (name, *map(_specialised, named.items()))) not in self._variants:
                self._variants.add(variant)
                self.compiled[name] += 1
            if gpu.thread.capturing:
                gpu.thread.capturing.record(launch, (), named, {})
            else:
                gpu.launch("kernel", launch((), named)[1])

    def compile(self, function, **options):
        """Dynamo traces and guards it as ever, so that its recompilations are real."""
        gpu, name, ran = self._gpu, function.__name__, []

        def backend(graph, inputs):
            self.compiled[name] += 1
            return lambda *args: ran.append(True) or graph.forward(*args)

        with gpu.suspended():
            traced = _compile(function, **options | {"backend": backend})

        def launch(args, _):
            ran.clear()
            result = traced(*args)
            self.ran_eagerly[name] += not ran
            if len(ran) > 1:
                raise CudaRuleError(f"{name} has a graph break, so it is not fused")
            return result, [Access.of(tensor, False) for tensor in tensors_in(args)]

        def call(*args):
            if not all(map(allocation_of, tensors_in(args))):
                raise CudaRuleError(f"{name}: tensors on different devices")
            with gpu.suspended():
                result, accesses = launch(args, {})
                fresh = {i: t for i, t in enumerate(tensors_in(result)) if not allocation_of(t)}
                gpu.allocate(fresh.values())
                if gpu.thread.capturing:
                    gpu.thread.capturing.record(launch, args, {}, fresh)
                else:
                    gpu.launch("compiled", accesses + [Access.of(t, True) for t in fresh.values()])
            return result

        return call


def _specialised(argument):
    """What Triton compiles a variant for. Constants have upper-case names."""
    name, value = argument
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if name.isupper():
        return value
    return (value == 1, value % 16 == 0) if isinstance(value, int) else None


@cache
def _stored(kernel):
    """The arguments that a kernel writes to."""
    return re.findall(r"tl\.store\((\w+)", getsource(kernel))
