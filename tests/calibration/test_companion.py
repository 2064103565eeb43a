import json

import pytest
import torch

from sv_backend import LLM, SamplingParams, SetupError
from sv_backend.calibration.weights import inner_layers
from tests.system.test_files import room_for
from tests.toys import save_model, stock_model


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_quantize_leaves_few_levels_per_group_of_inputs(sv, tmp_path, family):
    draft = save_model(tmp_path / "draft", family)
    before = stock_model(draft)
    sv("companion", "quantize", draft=draft, output=tmp_path / "new", bits=3)
    after = stock_model(tmp_path / "new")
    for old, new in zip(inner_layers(before), inner_layers(after), strict=True):
        old, new = (m.weight.T if family == "gpt2" else m.weight for m in (old, new))
        assert max(len(row.unique()) for row in new[:, :64]) == 8
        assert 0 < (new - old).abs().max() <= (old.max() - old.min()) / 14
    assert torch.equal(before.get_input_embeddings().weight, after.get_input_embeddings().weight)


@pytest.mark.parametrize("output", [".", "../link", "../dangling"])
def test_an_empty_folder_or_a_link_takes_the_model(sv, triple, tmp_path, monkeypatch, output):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    (tmp_path / "dangling").symlink_to("new")
    monkeypatch.chdir(tmp_path / "empty")
    sv("companion", "quantize", draft=triple["draft"], output=output)
    assert stock_model(output).num_parameters() == stock_model(triple["draft"]).num_parameters()
    assert not list(tmp_path.rglob(".sv-*"))


def test_a_full_disk_leaves_no_half_of_a_model(sv, triple, tmp_path):
    with pytest.raises(SetupError, match="Cannot write"), room_for(5000):
        sv("companion", "quantize", draft=triple["draft"], output=tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_finetune_makes_a_draft_that_is_accepted_more(sv, triple, prompts, tmp_path):
    target, draft = triple["target"], save_model(tmp_path / "draft", noise=0.15)
    options = {"prompts": prompts, "max_tokens": 40, "epochs": 3, "learning_rate": 0.02}
    models = {"target": target, "draft": draft, "output": tmp_path / "new"}
    report = json.loads(sv("companion", "finetune", "--json", **models, **options))
    before, after = report["held_out_divergence"].values()
    assert 0 < after < 0.8 * before and report["requests"] == 36

    def acceptance(name):
        llm = LLM(target, draft=name, policy="sd", draft_length=1, dtype="float32")
        params = [SamplingParams(max_tokens=60, seed=100 + n) for n in range(40)]
        outputs = llm.chat([[{"role": "user", "content": f"{n} y"}] for n in range(40)], params)
        return sum(o.accepted for o in outputs) / sum(o.drafted for o in outputs)

    assert acceptance(tmp_path / "new") > acceptance(draft) + 0.03


def test_bad_input_is_refused_and_nothing_is_overwritten(sv, triple, tmp_path):
    with pytest.raises(SetupError, match="already exists"):
        sv("companion", "quantize", draft=triple["draft"], output=triple["draft"])
    usual = {"target": triple["target"], "output": tmp_path / "new"}
    for options, words in [
        ({}, "no draft model"),
        ({"draft": triple["draft"], "learning_rate": 0}, "above 0"),
        ({"draft": save_model(tmp_path / "odd", swap=(5, 6))}, "different tokenizer"),
    ]:
        with pytest.raises(SetupError, match=words):
            sv("companion", "finetune", **usual, **options)
    assert not usual["output"].exists()
