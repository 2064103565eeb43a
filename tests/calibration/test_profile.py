import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from sv_backend import LLM, SamplingParams, SetupError
from sv_backend.config import Settings
from sv_backend.drafters.signals import COMPANION_SIGNALS, DRAFT_SIGNALS
from sv_backend.formats.profile import Profile
from sv_backend.policies.auto.policy import Auto
from sv_backend.startup import assembly
from sv_backend.startup.loading import load_models
from sv_backend.startup.warm_start import WarmStart
from tests.toys import save_model

CPU = torch.device("cpu")


@pytest.fixture
def settings(calibrated, triple):
    return Settings(**triple, profile=calibrated["output"], dtype="float32", max_batch_size=16)


def edited(settings, folder, change):
    values = json.loads(Path(settings.profile).read_text())
    change(values)
    (folder / "edited.json").write_text(json.dumps(values))
    return settings.replace(profile=folder / "edited.json")


def test_a_profile_warms_the_start_and_leaves_the_output_alone(
    settings, calibrated, plain, monkeypatch
):
    monkeypatch.setattr(assembly, "measure", lambda _: pytest.fail("costs were measured"))
    params = SamplingParams(max_tokens=12, seed=1)
    [output] = LLM(**settings.model_dump(exclude_unset=True)).generate(["Hi"], params)
    assert output.token_ids == plain.generate(["Hi"], params)[0].token_ids

    contexts = []
    overrides = assembly.Overrides(policy=lambda context: contexts.append(context) or Auto(context))
    assembly.assemble(settings, load_models(settings), overrides)
    policy, rate = Auto(contexts[0]), calibrated["report"]["acceptance_rate"]
    assert policy.controller.unscored.acceptance == pytest.approx(rate, abs=0.01)
    chances, matched = policy.by_both.earlier
    assert chances.mean() == pytest.approx(rate, abs=0.01) and len(matched) > 500
    sampled, greedy = (policy.by_both.estimators[kind].weights for kind in (False, True))
    assert not np.allclose(sampled, greedy, atol=0.05)  # only the kind that was calibrated moved


def test_it_fits_a_copied_model_any_of_its_companions_and_none(settings, calibrated, tmp_path):
    copy = shutil.copytree(settings.draft, tmp_path / "copy", copy_function=shutil.copy)
    for companion in (calibrated["useless"], settings.companion, None):
        warm = WarmStart.open(settings.replace(draft=copy, companion=companion))
        assert [model.name for model in warm.models.values()][2:] == [companion] * bool(companion)
        assert warm.curves(CPU).keys() == warm.models.keys()
    assert not WarmStart.open(settings.replace(max_batch_size=17)).curves(CPU)


@pytest.mark.parametrize("role", ["target", "draft", "companion"])
def test_another_model_is_refused_by_name(settings, tmp_path, role):
    other = save_model(tmp_path / "other", noise=0.01)
    with pytest.raises(SetupError, match=f"made for {role} .*{getattr(settings, role)}.*{other}"):
        load_models(settings.replace(**{role: other}))


def test_other_conditions_are_refused_by_name(settings, tmp_path):
    with pytest.raises(SetupError, match="acceptance 'coupled', not 'rejection'"):
        WarmStart.open(settings.replace(acceptance="rejection"))
    with pytest.raises(SetupError, match="dtype 'float32', not 'auto'"):
        WarmStart.open(settings.replace(dtype="auto")).curves(CPU)
    with pytest.raises(SetupError, match="device 'NVIDIA H100', not"):
        load_models(
            edited(settings, tmp_path, lambda p: p["hardware"].update(device="NVIDIA H100"))
        )
    assert not WarmStart.open(edited(settings, tmp_path, lambda p: p.update(hardware=None))).curves(
        CPU
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda p: p.update(format=2), "has format 2.*upgrade"),
        (lambda p: p.pop("format"), "is damaged"),
        (lambda p: p.update(matched="01"), "no valid contents"),
        (lambda p: p["models"][0]["timings"]["seconds"].pop(), "no valid models.0.timings"),
        (
            lambda p: p["models"][1]["signals"]["lead"].insert(0, np.nan),
            "no valid models.1.signals",
        ),
    ],
)
def test_a_bad_file_is_refused(settings, tmp_path, change, words):
    with pytest.raises(SetupError, match=words):
        load_models(edited(settings, tmp_path, change))


def test_format_1_still_opens(settings):
    profile = Profile.read(Path(__file__).with_name("profile-1.json"))
    warm = WarmStart(settings, profile, {model.role: model for model in profile.models})
    chances, matched = warm.predictor(DRAFT_SIGNALS + COMPANION_SIGNALS).earlier
    assert chances[matched].mean() > chances[~matched].mean() + 0.2
    assert profile.hardware.runtime == "torch" and warm.models["target"].timings.seconds[0] > 0


def test_an_early_exit_is_calibrated_and_known_by_its_depth(sv, tmp_path):
    target, profile = save_model(tmp_path / "t", num_hidden_layers=3), tmp_path / "p.json"
    chosen = {"target": target, "draft": "layers:1", "companion": "layers:2", "max_batch_size": 2}
    assert "all signals" in sv(
        "calibrate", "--no-chat", **chosen, requests=2, max_tokens=8, output=profile
    )
    assert WarmStart.open(Settings(**chosen, profile=profile)).curves(CPU)
    with pytest.raises(SetupError, match="draft 'layers:1', not 'layers:2'"):
        WarmStart.open(Settings(target=target, draft="layers:2", profile=profile))
