"""The exported graph and its runtime, on onnxruntime."""

import numpy as np
import pytest
import torch

from sv_backend.runtimes.compiled import onnx_graph
from sv_backend.runtimes.compiled.executor import ALIGNMENT
from tests.runtimes.compiled.building import SMALL, build, open_runtime
from tests.runtimes.contract import Contract, expected, make_batch
from tests.toys import save_model, stock_model

LENGTH = SMALL["max_model_len"]


class TestFamilies(Contract):
    """Grouped heads; sliding beside full layers; learned positions with a scale per layer."""

    @pytest.fixture(scope="class", params=["llama", "gemma3_text", "gpt2"])
    @staticmethod
    def built(request, triple, engines, tmp_path_factory):
        if request.param == "llama":
            return triple["target"], engines
        target = save_model(tmp_path_factory.mktemp("model"), request.param)
        return target, build(tmp_path_factory.mktemp("engines"), target=target)

    @pytest.fixture
    def runtime(self, built):
        return open_runtime(built[1])

    @pytest.fixture
    def reference(self, built):
        return stock_model(built[0])


@pytest.fixture
def runtime(engines):
    runtime = open_runtime(engines)
    run, runtime.calls = runtime._executor.run, []

    def recording(inputs, outputs, profile):
        for tensor in (*inputs.values(), *outputs.values()):
            assert tensor.is_contiguous()
            assert tensor.storage_offset() * tensor.itemsize % ALIGNMENT == 0
        runtime.calls.append((profile, *inputs["pad_index"].shape))
        run(inputs, outputs, profile)

    runtime._executor.run = recording
    return runtime


@pytest.fixture
def step(runtime, triple):
    """Takes {row: (start, end)} over one fixed text per row, and checks the logits."""
    texts = np.random.default_rng(0).integers(257, size=(12, LENGTH)).tolist()
    reference = stock_model(triple["target"])

    def run(spans):
        runtime.calls.clear()
        sequences = [texts[row][:end] for row, (_, end) in spans.items()]
        starts = [start for start, _ in spans.values()]
        logits = runtime.forward(make_batch(runtime, sequences, starts, [[row] for row in spans]))
        torch.testing.assert_close(
            logits, expected(reference, sequences, starts), atol=2e-4, rtol=0
        )
        return runtime.calls

    return run


def test_a_prompt_pads_no_decoding_row(step):
    step({0: (0, 5), 2: (0, 3), 3: (0, 4)})
    calls = step({3: (4, 6), 1: (0, 90), 0: (5, 6), 2: (3, 4)})
    assert calls == [(onnx_graph.DECODE, 4, 2), (onnx_graph.PREFILL, 1, 90)]


def test_neighbouring_prompts_share_calls(step):
    calls = step({row: (0, 20 + row) for row in (7, 0, 1, 2, 3, 4)})
    assert calls == [
        (onnx_graph.PREFILL, 4, 23),
        (onnx_graph.PREFILL, 1, 24),
        (onnx_graph.PREFILL, 1, 27),
    ]


def test_full_rows_survive_the_padding_of_others(step):
    step({1: (0, LENGTH - 10)})
    assert len(step({0: (0, 60), 1: (LENGTH - 10, LENGTH - 1)})) == 2  # 60 would not fit in row 1
    step({0: (60, 66), 2: (0, 6)})  # row 1 is idle in between
    step({0: (66, 72), 1: (LENGTH - 1, LENGTH)})


def test_nan_left_in_a_row_does_not_reach_its_next_owner(runtime, step):
    step({0: (0, 30), 1: (0, 30)})
    runtime._cache[:, 0, :, :30] = torch.nan
    step({0: (0, 2), 1: (30, 31)})
    assert runtime._cache.isfinite().all()
