"""The whole step on the CUDA runtime, with the sampling path that a GPU takes."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from triton.runtime.interpreter import InterpretedFunction

from sv_backend.assembly import assemble
from sv_backend.config import Settings
from sv_backend.loading import load_models
from sv_backend.sampling import fusion
from sv_backend.sampling.processing import process
from tests.gpu.conftest import DEVICE, needs_gpu
from tests.sampling.reference import distribution
from tests.sampling.test_exactness import SHAPED, crowded_engine, p_value
from tests.sampling.test_processing import drafted_rows
from tests.toys import (
    TableRuntime,
    line,
    outputs,
    random_tables,
    request,
    stock_greedy,
    stock_model,
    toy_engine,
)

GPU = DEVICE.type == "cuda"
EVERYTHING = {"top_p": 0.99, "temperature": 9, "min_p": 1e-4, "min_tokens": 20, "logprobs": 2}
EVERYTHING |= {"stop_token_ids": [0], "frequency_penalty": 0.1, "max_tokens": 30}


@pytest.fixture(autouse=True)
def fused_path(monkeypatch):
    """Off a GPU, the fused functions are traced whole, as for one, and then run unfused."""
    if not GPU:
        monkeypatch.setattr(fusion, "on_accelerator", lambda tensor: True)
        monkeypatch.setattr(fusion, "compiled", traced)


@cache
def traced(function):
    return torch.compile(function, dynamic=True, fullgraph=True, backend="aot_eager")


@pytest.fixture(scope="module")
def models(triple, cuda_path):
    sizes = {"max_batch_size": 4, "max_prefill_tokens": 16, "max_model_len": 64, "draft_length": 3}
    settings = Settings(**triple, dtype="float32", device=str(DEVICE), **sizes)
    loaded = load_models(settings)
    if not GPU:  # the interpreter's costs mean nothing, and take long to measure
        loaded.curves = {"target": line(4, 1), "draft": line(0, 0.2), "companion": line(0, 0.2)}
    return settings, loaded


@pytest.mark.parametrize(
    ("policy", "overlap"), [("target", "off"), ("sd", "on"), ("sv", "off"), ("sv", "on")]
)
def test_greedy_tokens_equal_transformers(models, triple, policy, overlap):
    (settings, loaded), rng, new = models, np.random.default_rng(0), 24 if GPU else 7
    prompts = [rng.integers(1, 257, length).tolist() for length in (1, 29, 5)]
    engine = assemble(settings.replace(policy=policy, overlap=overlap), loaded)
    model = stock_model(triple["target"])
    wanted = [stock_greedy(model, prompt, new, eos_token_id=None) for prompt in prompts]
    assert outputs(engine, [request(p, max_tokens=new, temperature=0) for p in prompts]) == wanted


@pytest.mark.parametrize(
    "params", [{"top_p": 0.9}, {"top_p": 0.5, "top_k": 400}, SHAPED, EVERYTHING]
)
def test_fused_processing_of_flat_and_peaked_rows(params):
    requests, rows = drafted_rows([params], np.random.default_rng(0), DEVICE)
    spreads = np.array([[0.3], [0.3], [8], [1]], np.float32)
    logits = np.random.default_rng(1).standard_normal((4, 5000), np.float32) * spreads
    scores, _ = process(torch.tensor(logits, device=DEVICE), rows)
    for row, offset in enumerate(rows.offsets):
        output = rows.round.drafts[0, :offset].tolist()
        wanted = distribution(logits[row], requests[0].prompt, output, requests[0].params)
        # Rounding may move the top-p boundary by one token of thousands.
        assert np.abs(scores[row].softmax(0).cpu().numpy() - wanted).sum() < 1e-3


def on_device(tables):
    return {role: TableRuntime(table, device=DEVICE) for role, table in tables.items()}


@pytest.mark.parametrize("acceptance", ["coupled", "rejection"])
def test_samples_follow_the_target_law_with_overlap(acceptance):
    tables = random_tables(8)
    engine = crowded_engine(on_device(tables), acceptance=acceptance, overlap="on")
    assert p_value(engine, tables, SHAPED) > 1e-3


def test_a_seed_gives_the_same_tokens_as_on_a_cpu(monkeypatch):
    def run(tables):
        return outputs(toy_engine(tables), [request([1, 2], s, max_tokens=20) for s in range(8)])

    ours = run(on_device(random_tables(40)))
    monkeypatch.undo()
    assert ours == run(random_tables(40))


class HostReads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    NAMES = (
        "cpu",
        "item",
        "tolist",
        "nonzero",
        "__bool__",
        "__int__",
        "__float__",
        "masked_select",
    )

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        by_mask = (
            name in ("__getitem__", "__setitem__") and getattr(args[1], "dtype", None) == torch.bool
        )
        if name in self.NAMES or by_mask:
            self.calls[name] += 1
        return func(*args, **(kwargs or {}))


def warm_engine(models, acceptance, overlap):
    settings, loaded = models
    engine = assemble(settings.replace(acceptance=acceptance, overlap=overlap), loaded)
    for seed in range(4):
        engine.add(request([seed + 1, 2], seed, **EVERYTHING))
    for _ in range(3):
        engine.step()
    return engine


@needs_gpu
@pytest.mark.parametrize(("acceptance", "overlap"), [("coupled", "on"), ("rejection", "off")])
def test_a_step_synchronises_at_most_twice(models, acceptance, overlap):
    warm_engine(models, acceptance, overlap).step()  # compiles for the shapes that follow
    engine = warm_engine(models, acceptance, overlap)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as caught:
            engine.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchroniz" in str(w.message)]
    assert 1 <= len(waits) <= 2, waits


@pytest.mark.skipif(GPU, reason="the real check above runs")
@pytest.mark.parametrize(("acceptance", "overlap"), [("coupled", "on"), ("rejection", "off")])
def test_a_step_reads_the_device_twice(models, monkeypatch, acceptance, overlap):
    def unwatched(function):  # compiled whole above, so it cannot read; nor can a kernel
        def call(*args, **kwargs):
            with torch._C.DisableTorchFunction():
                return function(*args, **kwargs)

        return call

    monkeypatch.setattr(fusion, "compiled", unwatched)
    monkeypatch.setattr(InterpretedFunction, "run", unwatched(InterpretedFunction.run))
    engine = warm_engine(models, acceptance, overlap)
    with HostReads() as reads:
        engine.step()
    assert reads.calls == {"cpu": 2}
