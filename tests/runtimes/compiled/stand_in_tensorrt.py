"""TensorRT's runtime for a machine with no GPU. It sees only shapes and addresses, as the real one
does, and refuses what that refuses. What computes the logits is up to each engine."""

import ctypes
from contextlib import nullcontext
from math import prod
from types import SimpleNamespace

import torch

from sv_backend.startup import loading

TYPES = {"INT32": torch.int32, "INT64": torch.int64, "HALF": torch.float16, "FLOAT": torch.float32}
_KINDS = {"tensor(int32)": "INT32", "tensor(float16)": "HALF", "tensor(float)": "FLOAT"}


def pretend_gpu(patch, capability=(8, 9)):
    """One GPU, whose memory is the host's."""
    default, own = (
        SimpleNamespace(cuda_stream=handle, synchronize=lambda: None, wait_stream=lambda _: None)
        for handle in (0, 77)
    )
    patch.setattr(torch.cuda, "device_count", lambda: 1)
    patch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    patch.setattr(torch.cuda, "device", nullcontext)
    patch.setattr(torch.cuda, "current_stream", lambda: default)
    patch.setattr(torch.cuda, "default_stream", lambda: default)
    patch.setattr(torch.cuda, "Stream", lambda: own)
    patch.setattr(loading, "resolve_device", lambda name: torch.device("cpu"))


def view(address, shape, dtype):
    memory = (ctypes.c_char * (prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def runtime_class(load):
    """`load` turns a plan's bytes into an `Engine`."""
    return lambda logger: SimpleNamespace(deserialize_cuda_engine=lambda data: load(bytes(data)))


def running(session, profiles, aliases):
    """An engine that computes with onnxruntime, within the profiles that were built."""
    inputs, outputs = session.get_inputs(), session.get_outputs()

    def compute(io):
        results = session.run(None, {i.name: io[i.name].numpy() for i in inputs})
        for output, result in zip(outputs, results, strict=True):
            io[output.name].copy_(torch.from_numpy(result))

    tensors = {t.name: (_KINDS[t.type], t.shape) for t in (*inputs, *outputs)}
    bounds = [{axis: most for axis, (_, most) in sizes.items()} for sizes in profiles]
    return Engine(tensors, bounds, compute, aliases)


class Engine:
    """`tensors`: each one's type, and its axes as sizes or names. `profiles`: each name's bound."""

    device_memory_size_v2 = 1024

    def __init__(self, tensors, profiles, compute, aliases=()):
        self._tensors, self._profiles = tensors, profiles
        self._compute, self._aliases = compute, dict(aliases)
        self.num_io_tensors, self.num_optimization_profiles = len(tensors), len(profiles)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_dtype(self, name):
        return SimpleNamespace(name=self._tensors[name][0])

    def get_aliased_input_tensor(self, name):
        return self._aliases.get(name)

    def create_execution_context(self, strategy):
        return Context(self)


class Context:
    def __init__(self, engine):
        self._engine, self._bounds = engine, engine._profiles[0]
        self._shapes, self._addresses, self._scratch = {}, {}, 0

    def set_optimization_profile_async(self, index, stream):
        self._bounds = self._engine._profiles[index]

    def set_device_memory(self, address, size):
        self._scratch = size

    def set_input_shape(self, name, shape):
        self._shapes[name] = shape
        return all(
            size == axis if isinstance(axis, int) else 1 <= size <= self._bounds[axis]
            for size, axis in zip(shape, self._engine._tensors[name][1], strict=True)
        )

    def get_tensor_shape(self, name):
        sizes = {}
        for known, shape in self._shapes.items():
            for axis, size in zip(self._engine._tensors[known][1], shape, strict=True):
                assert sizes.setdefault(axis, size) == size, f"{known} disagrees on {axis}"
        return tuple(sizes.get(axis, axis) for axis in self._engine._tensors[name][1])

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        engine, addresses = self._engine, self._addresses
        assert stream, "on the default stream, TensorRT may make the host wait"
        assert self._scratch >= engine.device_memory_size_v2
        assert all(addresses[a] == addresses[b] for a, b in engine._aliases.items())
        engine._compute(
            {
                name: view(addresses[name], self.get_tensor_shape(name), TYPES[kind])
                for name, (kind, _) in engine._tensors.items()
            }
        )
        return True
