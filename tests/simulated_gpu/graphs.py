"""CUDA graphs: a capture records calls with their scalars and addresses, for a replay."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from tests.simulated_gpu.rules import CudaRuleError, allocation_of, layout_of, tensors_in
from tests.simulated_gpu.streams import Access


class _Address(NamedTuple):
    """A graph remembers where a tensor was, and does not keep it alive."""

    storage: weakref.ref
    dtype: torch.dtype
    layout: tuple


class Graph:
    def __init__(self):
        self.pool, self._calls = None, []
        self._references = {}  # one reference to each storage, by which a replay knows it

    def record(self, launch, args, kwargs, fresh):
        """`launch(args, kwargs)` returns its result and its accesses. `fresh` are the tensors
        that it allocates, by their index in the result."""
        made = {index: self._reference(tensor) for index, tensor in fresh.items()}
        self._calls.append((launch, _map(self._remember, (args, kwargs)), made))

    def _reference(self, tensor):
        storage = tensor.untyped_storage()
        if (reference := self._references.get(id(storage))) is None or reference() is not storage:
            reference = self._references[id(storage)] = weakref.ref(storage)
        return reference

    def _remember(self, value):
        if not isinstance(value, Tensor):
            return value
        if allocation_of(value) is None:
            return value.clone()  # a host scalar is passed by value
        return _Address(self._reference(value), value.dtype, layout_of(value))

    def replay(self):
        intermediates, accesses = {}, [Access(self.pool, writes=True)]

        def recall(value):
            if not isinstance(value, _Address):
                return value
            if (storage := value.storage()) is None:
                storage = intermediates.get(id(value.storage))
            if storage is None:
                raise CudaRuleError("A graph uses memory that was freed after its capture")
            return torch.empty(0, dtype=value.dtype).set_(storage, *value.layout)

        with self.gpu.suspended(), torch.inference_mode():
            for launch, given, made in self._calls:
                result, own = launch(*_map(recall, given))
                accesses += own
                for index, reference in made.items():
                    storage = tensors_in(result)[index].untyped_storage()
                    if (kept := reference()) is None:
                        intermediates[id(reference)] = storage
                    else:
                        kept.copy_(storage)
            self.gpu.launch("replay", accesses)


def _map(function, value):
    if type(value) in (tuple, list):
        return type(value)([_map(function, item) for item in value])
    if type(value) is dict:
        return {key: _map(function, item) for key, item in value.items()}
    return function(value)
