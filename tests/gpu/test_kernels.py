"""Each Triton kernel against its PyTorch twin, which stands in for it on the simulated GPU."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sv_backend.models.attention import Geometry, Layer
from sv_backend.runtimes.pytorch.cuda import kernels
from sv_backend.runtimes.pytorch.cuda.cache import CudaCache
from sv_backend.runtimes.pytorch.cuda.norm import rms_norm
from sv_backend.runtimes.pytorch.cuda.tables import pack, unpack
from sv_backend.sampling import nucleus
from tests.gpu.conftest import DEVICE, SIMULATED
from tests.runtimes.contract import Tree, tree_batch
from tests.simulated_gpu.twins import TWINS

HALF = torch.float16 if SIMULATED else torch.bfloat16  # the interpreter has no bfloat16


class Paired:
    """Launches a kernel, and its twin on copies of the same arguments. All must end alike."""

    def __init__(self, kernel):
        self.kernel, self.launches = kernel, 0

    def __getitem__(self, grid):
        return partial(self._launch, grid)

    def _launch(self, grid, *args, **options):
        named = dict(zip(self.kernel.arg_names, args, strict=False)) | options
        copies = {k: v.cpu().clone() if torch.is_tensor(v) else v for k, v in named.items()}
        TWINS[self.kernel.fn.__name__](grid, **copies)
        self.kernel[grid](*args, **options)
        for name, value in named.items():
            if torch.is_tensor(value):
                close(value.cpu(), copies[name])
        self.launches += 1


def close(ours, theirs):
    tolerance = 3e-2 if ours.dtype == HALF else 1e-4
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.fixture(autouse=True)
def paired(request, monkeypatch):
    if SIMULATED:
        monkeypatch.setattr(request.getfixturevalue("simulated_gpu").compilers, "twins", {})
    pairs = {}
    for name in TWINS:
        module = nucleus if name == "bisect" else kernels
        monkeypatch.setattr(module, name, pairs.setdefault(name, Paired(getattr(module, name))))
    yield
    assert any(pair.launches for pair in pairs.values())


def normal(*shape, dtype=torch.float32):
    values = np.random.default_rng(shape).standard_normal(shape)
    return torch.from_numpy(values).to(DEVICE, dtype)


@pytest.mark.parametrize(
    ("geometry", "layer"),
    [
        (Geometry(1, 10, 2, 128, HALF), Layer(0, 0.09, 0, 0.0)),
        (Geometry(1, 2, 2, 40, torch.float32), Layer(0, 0.3, 70, 2.0)),
        (Geometry(1, 4, 1, 8, torch.float32), Layer(0, 0.5, 5, 0.0, skip=1)),
    ],
    ids=["grouped", "window and soft cap", "first position masked"],
)
def test_paged_attention(geometry, layer):
    """A prompt, a long cache, a root with a deep tree, and the last level of a full one, padded.
    Plain attention must agree too."""
    rng = np.random.default_rng(0)
    shapes = (19, []), (151, []), (30, [2, 1, 2, 1, 1, 1, 2]), (40, [8] * 7 + [5, 3])
    trees, starts = [Tree.random(rng, *shape) for shape in shapes], [0, 150, 29, 101]
    blocks = [[6, 0, 0, 0, 0], [1, 7, 3, 0, 5], [4, 2, 0, 0, 0], [8, 11, 9, 10, 0]]
    batch = tree_batch(SimpleNamespace(device=DEVICE), trees, starts, map(len, trees), blocks)
    tokens, padded = len(batch.tokens), 36
    # Static buffers hold the ancestors of earlier passes, where this one has no node.
    ancestors = batch.tree.ancestors.masked_fill(batch.tree.ancestors == 0, -1)
    cache, size = CudaCache(geometry, DEVICE), geometry.head_size
    cache.allocate(12)
    tables = unpack(torch.from_numpy(pack(batch, padded, cache.tile_tokens)).to(DEVICE), padded)
    heads = geometry.heads, geometry.kv_heads, geometry.kv_heads
    qkv = normal(1, padded, sum(heads), size, dtype=geometry.dtype).transpose(1, 2).split(heads, 1)

    results = []
    for cache.use_kernels in (True, False):
        cache._pool.copy_(normal(*cache._pool.shape))
        out = cache.bind(batch, tables, ancestors)(layer, *qkv)
        results.append((out[:, :tokens].cpu(), cache._pool.cpu()))
    for pair in zip(*results, strict=True):
        close(*pair)


@pytest.mark.parametrize(("width", "dtype"), [(40, torch.float32), (896, HALF)])
def test_rms_norm(width, dtype):
    x, gain = normal(1, 3, width, dtype=dtype), normal(width)
    wanted = x.float() * (x.float().square().mean(2, keepdim=True) + 0.1).rsqrt() * gain
    close(rms_norm(gain, 0.1, x), wanted.to(dtype))


def test_the_top_p_threshold():
    scores = normal(3, 5000)
    scores -= scores.amax(1, keepdim=True)
    needed = scores.exp().sum(1, keepdim=True) * torch.tensor([[0.3], [0.5], [0.6]], device=DEVICE)
    unsettled = torch.tensor([True, False, True], device=DEVICE)
    floor = nucleus._by_bisection(scores, needed, unsettled, torch.zeros_like(needed))
    held = (scores.exp() * (scores >= floor)).sum(1, keepdim=True)
    assert floor[1] == 0 and ((held / needed)[unsettled] - 1).abs().max() < 2e-3
