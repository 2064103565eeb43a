"""Compiles the kernels for an H100, with no GPU. Must run without the Triton interpreter."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sv_backend.models.attention import Geometry, Layer
from sv_backend.runtimes.pytorch.cuda import kernels
from sv_backend.runtimes.pytorch.cuda.cache import CudaCache
from sv_backend.sampling import nucleus

SHARED_BYTES = 99 * 1024  # the least that any GPU since Ampere gives a block
NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def build(kernel, types, constants, **options):
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    # A real launch declares which pointers and integers are multiples of 16, and that selects
    # vector loads and asynchronous copies, which take more shared memory.
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types) if kind != "fp32"}
    source = ASTSource(kernel, signature, constants, aligned)
    result = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    assert result.asm["cubin"] and result.metadata.shared <= SHARED_BYTES, result.metadata.shared
    print(kernel.__name__, result.metadata.shared)


for geometry, layer in [
    (Geometry(1, 40, 8, 128, torch.bfloat16), Layer(0, 1.0, 0, 0.0)),  # Qwen2.5 32B
    (Geometry(1, 8, 4, 256, torch.float16), Layer(0, 1.0, 4096, 50.0)),  # Gemma 2
    (Geometry(1, 4, 2, 40, torch.float32), Layer(0, 1.0, 5, 0.0, skip=1)),
]:
    constants = CudaCache(geometry, torch.device("cpu")).constants(layer)
    data = [f"*{NAMES[geometry.dtype]}"] * 4
    tables = "*i32", "*i32", "*i32", "*i64", "*i32"
    build(kernels.attend, [*data, *tables, "i32", "i32", "fp32"], constants, num_stages=2)
    sizes = {name: constants[name] for name in ("KV_HEADS", "D", "D_PADDED")}
    build(kernels.store, [*data, "*i32", *["i32"] * 4], sizes, num_warps=1)
build(kernels.rms_norm, ["*bf16", "*fp32", "*bf16", "fp32"], {"WIDTH": 5120, "PADDED": 8192})
build(nucleus.bisect, ["*fp32", "*fp32", "*i32", "*fp32", "i32"], {"STRIDE": 4096}, num_warps=16)
