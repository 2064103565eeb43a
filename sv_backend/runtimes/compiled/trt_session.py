"""Runs a TensorRT engine, be it from TensorRT, TensorRT-RTX or TensorRT-LLM."""

import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sv_backend.errors import SetupError
from sv_backend.formats.manifest import REBUILD
from sv_backend.runtimes.compiled.session import Session

_TYPES = {
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.float16: "HALF",
    torch.bfloat16: "BF16",
    torch.float32: "FLOAT",
}


class TrtSession(Session):
    def __init__(
        self, trt: Any, plan: Path, device: torch.device, aliases: Mapping[str, str]
    ) -> None:
        """`aliases` names, for each output that must be written in place, its input."""
        super().__init__()
        self.device = device
        self._plan = plan
        with torch.cuda.device(device):
            self._logger = trt.Logger(trt.Logger.WARNING)  # must outlive the engine
            self._runtime = trt.Runtime(self._logger)
            with plan.open("rb") as f, mmap.mmap(f.fileno(), 0, access=mmap.ACCESS_READ) as data:
                self._engine = engine = self._runtime.deserialize_cuda_engine(data)
            if engine is None:
                raise SetupError(
                    f"TensorRT cannot load {plan} (its log is above); free some GPU memory, or "
                    f"{REBUILD} on this machine."
                )
            for output, source in aliases.items():
                if engine.get_aliased_input_tensor(output) != source:
                    raise SetupError(
                        f"{plan} does not update {source} in place; {REBUILD} with another "
                        "TensorRT release."
                    )
            names = map(engine.get_tensor_name, range(engine.num_io_tensors))
            self._types = {name: engine.get_tensor_dtype(name).name for name in names}

            # Switching a context's profile is slow, so each has its own. They never overlap in
            # time, and share their scratch memory.
            size = engine.device_memory_size_v2
            self._scratch = torch.empty(size, dtype=torch.uint8, device=device)
            self._contexts = []
            self._stream = stream = torch.cuda.Stream()
            for profile in range(engine.num_optimization_profiles):
                context = engine.create_execution_context(
                    trt.ExecutionContextAllocationStrategy.USER_MANAGED
                )
                if context is None:
                    raise SetupError(f"TensorRT cannot start {plan}; free some GPU memory.")
                context.set_optimization_profile_async(profile, stream.cuda_stream)
                context.set_device_memory(self._scratch.data_ptr(), size)
                self._contexts.append(context)
            stream.synchronize()

    def _bind_input(self, profile: int, name: str, tensor: Tensor) -> None:
        if name in self._types:  # a builder may drop an input that the model does not read
            if not self._contexts[profile].set_input_shape(name, tuple(tensor.shape)):
                raise self._refusal(name, tensor)
            self._set_address(profile, name, tensor)

    def _bind_output(self, profile: int, name: str, tensor: Tensor) -> None:
        # The engine is given a bare address, and would write past the end of a smaller tensor.
        if tuple(self._contexts[profile].get_tensor_shape(name)) != tuple(tensor.shape):
            raise self._refusal(name, tensor)
        self._set_address(profile, name, tensor)

    def _set_address(self, profile: int, name: str, tensor: Tensor) -> None:
        fits = self._types[name] == _TYPES[tensor.dtype]
        if not (fits and self._contexts[profile].set_tensor_address(name, tensor.data_ptr())):
            raise self._refusal(name, tensor)

    def _launch(self, profile: int) -> None:
        with torch.cuda.device(self.device):
            current = torch.cuda.current_stream()
            # On CUDA's default stream TensorRT may synchronise, which would make the host wait.
            stream = self._stream if current == torch.cuda.default_stream() else current
            stream.wait_stream(current)
            launched = self._contexts[profile].execute_async_v3(stream.cuda_stream)
            current.wait_stream(stream)
        if not launched:
            raise SetupError(f"TensorRT could not run {self._plan}; see its log above.")

    def _refusal(self, name: str, tensor: Tensor) -> SetupError:
        return SetupError(
            f"{self._plan} does not take {name} as {tensor.dtype} {list(tensor.shape)}; {REBUILD}."
        )
