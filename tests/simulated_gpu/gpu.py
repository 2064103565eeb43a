"""A GPU that is not there: code takes its `cuda` branches, the CPU computes, CUDA's rules hold.

These raise `CudaRuleError`:
- mixing devices, `.numpy()` of a device tensor, and a host tensor given to a kernel;
- a host wait or a copy from the host during capture, and replaying a graph whose input is freed.
These are noted in `hazards`, since on a GPU they go wrong only now and then:
- two streams using the same elements of a tensor, or one graph pool, with no order between them;
- memory freed and reusable by its own stream while another may still be using it;
- pinned memory changed before its copy is known to have ended.
Memory from `empty` holds NaN, freed memory stays cached, and the device can run out.

It covers every thread started after `install`, which must come before any kernel is imported, and
lasts as long as the process. It has one device, and knows nothing of speed, NCCL, cuBLAS's rounding
or Inductor's code.
"""

import os
import threading
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial

os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

import torch
import torch._dynamo
from torch.overrides import _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction

from tests.simulated_gpu.allocator import Allocator, Pool
from tests.simulated_gpu.compilers import Compilers
from tests.simulated_gpu.graphs import Graph
from tests.simulated_gpu.modes import Devices, Operators
from tests.simulated_gpu.rules import CudaRuleError, site
from tests.simulated_gpu.streams import Event, Order, Stream


class _Thread(threading.local):
    """As in CUDA, each thread has a current stream, and captures by itself."""

    capturing = None
    on_device = False  # whether new tensors are put there
    suspended = False

    def __init__(self, default_stream):
        self.stream = default_stream


class SimulatedGpu:
    def __init__(self, memory=2**31):
        self.hazards, self.waits = Counter(), Counter()  # by description, and by line
        self.counts = Counter()  # of launches and copies, by kind
        self.streams = []
        self.order, self.allocator = Order(self.hazards), Allocator(memory)
        self.compilers = Compilers(self)
        bound = {"Stream": Stream, "Event": Event, "CUDAGraph": Graph}
        self._types = {name: type(name, (base,), {"gpu": self}) for name, base in bound.items()}
        self.thread = _Thread(self._types["Stream"]())
        self._lock, self._sync_debug_mode = threading.RLock(), "default"

    def install(self):
        memory = self.allocator
        functions = {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "get_device_name": lambda device=None: "Simulated GPU",
            "get_device_capability": lambda device=None: (8, 9),
            "mem_get_info": lambda device=None: (memory.free, memory.capacity),
            "memory_allocated": lambda device=None: memory.allocated,
            "memory_reserved": lambda device=None: memory.reserved,
            "empty_cache": memory.empty_cache,
            "set_device": lambda device: None,
            "device": lambda device: nullcontext(),
            "device_of": lambda tensor: nullcontext(),
            "stream": self._using,
            "current_stream": lambda device=None: self.thread.stream,
            "default_stream": lambda device=None: self.streams[0],
            "synchronize": lambda device=None: self.wait(*self.streams),
            "set_sync_debug_mode": partial(setattr, self, "_sync_debug_mode"),
            "graph": self._capture,
            "graph_pool_handle": Pool,
            "is_current_stream_capturing": lambda: self.thread.capturing is not None,
        }
        for name, function in functions.items():
            setattr(torch.cuda, name, self._unless_suspended(function, getattr(torch.cuda, name)))
        vars(torch.cuda).update(self._types)
        torch.compile = self.compilers.compile
        InterpretedFunction.run = lambda *args, **more: self.compilers.launch_kernel(*args, **more)

        start = threading.Thread._bootstrap_inner

        def start_watched(thread):  # PyTorch's modes are per thread
            with Devices(self), Operators(self):
                start(thread)

        threading.Thread._bootstrap_inner = start_watched
        Devices(self).__enter__()
        Operators(self).__enter__()
        return self

    def _unless_suspended(self, ours, real):
        return lambda *args, **kwargs: (real if self.thread.suspended else ours)(*args, **kwargs)

    @contextmanager
    def _setting(self, name, value):
        before = getattr(self.thread, name)
        setattr(self.thread, name, value)
        try:
            yield
        finally:
            setattr(self.thread, name, before)

    @contextmanager
    def suspended(self):
        """Plain PyTorch, in which device tensors are the CPU tensors that they really are."""
        with self._setting("suspended", True), _pop_mode_temporarily(), _disable_current_modes():
            yield

    def placing(self):
        return self._setting("on_device", True)

    def _using(self, stream):
        return self._setting("stream", stream or self.thread.stream)

    @contextmanager
    def _capture(self, graph, pool=None, stream=None, capture_error_mode="global"):
        self.wait(*self.streams)
        self.allocator.empty_cache()
        graph.pool = pool or Pool()
        graph.pool.graphs.add(graph)
        self.allocator.pools.add(graph.pool)
        with self._setting("capturing", graph), self._using(stream):
            yield

    def allocate(self, tensors):
        graph = self.thread.capturing
        with self._lock:
            for storage in {id(s := t.untyped_storage()): s for t in tensors}.values():
                self.allocator.allocate(storage, self.thread.stream, graph and graph.pool)

    def launch(self, kind, accesses, stream=None):
        with self._lock:
            self.counts[kind] += 1
            self.order.launch(stream or self.thread.stream, [a for a in accesses if a.allocation])

    def wait(self, *streams):
        """The host waits for all that these streams, or events, have been given."""
        if self.thread.capturing:
            raise CudaRuleError("The host waits for the device during capture")
        if self._sync_debug_mode == "error":
            raise CudaRuleError("called a synchronizing CUDA operation")
        if self._sync_debug_mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        with self._lock, torch._C.DisableTorchFunction():
            self.waits[site()] += 1
            self.order.wait(*streams)
