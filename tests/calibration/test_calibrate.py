import json

import numpy as np
import pytest
import torch

from sv_backend import SetupError
from sv_backend.calibration import display, ranking
from sv_backend.calibration.evaluation import CrossValidator
from sv_backend.calibration.recording import record
from sv_backend.config import Settings
from sv_backend.formats.trace import Trace
from sv_backend.policies.cost.model import Costs
from sv_backend.startup.loading import Loaded
from sv_backend.system.terminal import printable
from tests.toys import TableRuntime, line, outputs, random_tables, request, toy_engine


def test_every_position_is_recorded_and_each_companion_scores_the_same_draft():
    tables = random_tables(8)
    runtimes = {role: TableRuntime(table) for role, table in tables.items()}
    extra = [TableRuntime(tables["target"]), TableRuntime(tables["draft"])]
    for runtime in (*runtimes.values(), *extra):
        runtime.allocate(12)  # so few that requests are preempted
    settings = Settings(**{role: role for role in tables}, max_batch_size=3)

    def requests():
        return [request([1, 2, 3, 4, 5, n], n, max_tokens=20, temperature=0) for n in range(5)]

    recorded = requests()
    seen = record(settings, Loaded(runtimes, None, frozenset(), 12, 48), extra, recorded)
    assert [one.output for one in recorded] == outputs(toy_engine(tables), requests())

    text = np.array(recorded[0].prompt + recorded[0].output)  # the oldest is never preempted
    context, own = (text[5:-3], text[6:-2]), seen.requests == 0
    assert (seen.matched[own] == (tables["draft"][context].argmax(1) == text[7:-1])).all()
    q, c = (torch.tensor(tables[role][context]).softmax(1) for role in ("draft", "companion"))
    loaded, oracle, twin = seen.companions
    assert np.allclose(loaded["s"][own], torch.minimum(q, c).sum(1), atol=1e-5)
    assert ((oracle["companion_lead"] > 0) == seen.matched).all() and 0 < seen.matched.mean() < 1
    assert np.allclose(twin["s"], 1, atol=1e-5)


def test_the_report_tells_a_good_companion_from_a_useless_one(calibrated, triple):
    report = calibrated["report"]
    rows = {row["name"]: row["estimators"] for row in report["companions"]}
    good, useless = rows[triple["companion"]], rows[calibrated["useless"]]
    draft = report["uncertainty_removed"]["draft"]
    assert good["all"]["interval"][0] > draft > 0
    assert good["s_a"]["uncertainty_removed"] > 0.1 > useless["s_a"]["uncertainty_removed"]
    assert abs(useless["all"]["uncertainty_removed"] - draft) < 0.04
    first = report["companions"][0]
    assert first["gain"] >= report["companions"][1]["gain"]
    assert report["uncertainty_removed"]["s_a"] == first["estimators"]["s_a"]["uncertainty_removed"]


def test_the_terminal_report_keeps_names_as_text(calibrated, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    display.show(calibrated["report"])
    printed = capsys.readouterr().out
    assert r"[bold]useless\x9b" in printed and "\x9b" not in printed
    assert printable(calibrated["report"]["advice"]) in printed


def test_the_trace_is_what_the_gpu_benchmark_replays(calibrated):
    trace = Trace.read(calibrated["trace"])
    assert trace.by_both.shape == (calibrated["report"]["positions"], 8)
    hits = trace.ranks[:, None] == np.arange(8)
    assert hits[:, 0].mean() == calibrated["report"]["acceptance_rate"] and hits[:, 1].any()
    gaps = [own[hits].mean() - own[~hits].mean() for own in (trace.by_draft, trace.by_both)]
    assert gaps[1] > gaps[0] > 0.1


def test_a_trace_of_the_first_release_opens(tmp_path):
    (path := tmp_path / "trace.json").write_text(
        '{"source":"old","predicted_percent":[99,19,29,82],"matched":"1011"}'
    )
    trace = Trace.read(path)
    assert trace.ranks.tolist() == [0, 1, 0, 0] and (trace.by_draft == 0.75).all()
    assert trace.by_both[:, 0].tolist() == [0.99, 0.19, 0.29, 0.82]


@pytest.mark.parametrize("options", [{"acceptance": "rejection"}, {"temperature": 0}, {"top_k": 1}])
def test_a_draft_alone_that_is_never_wrong_gives_valid_json(sv, triple, tmp_path, options):
    models = {"target": triple["target"], "draft": triple["target"], "dtype": "float32"}
    small = {"requests": 3, "max_tokens": 6, "max_batch_size": 3, "output": tmp_path / "p.json"}
    printed = sv("calibrate", "--json", "--no-chat", **models, **small, **options)
    report = json.loads(printed, parse_constant=pytest.fail)
    assert report["acceptance_rate"] == 1 and report["uncertainty_removed"] == {"draft": 0}


def test_scores_are_right_for_known_chances():
    rng = np.random.default_rng(0)
    chances = rng.choice([0.11, 0.89], 20_000)  # half a bit is left of one
    validator = CrossValidator(np.arange(20_000) // 100, rng.random(20_000) < chances)
    scores = validator.scores(chances)
    assert scores["interval"][0] < 0.5 < scores["interval"][1] < scores["interval"][0] + 0.05
    assert scores["information_gain_bits"] == pytest.approx(0.5, abs=0.02)
    assert scores["auc"] == pytest.approx(0.89, abs=0.01) and scores["calibration_error"] < 0.01
    assert validator.scores(chances.round())["calibration_error"] == pytest.approx(0.11, abs=0.01)


def test_fitting_recovers_from_a_start_that_is_sure_and_wrong():
    rng = np.random.default_rng(0)
    sure, matched = rng.uniform(0.99, 1, 2000), rng.random(2000) < 0.4
    signals = {"top_probability": sure, "probability": sure, "lead": rng.uniform(8, 12, 2000)}
    chances = CrossValidator(np.arange(2000) // 50, matched).logistic(signals)
    assert np.abs(chances - 0.4).max() < 0.1


def test_a_signal_that_only_names_the_request_earns_nothing():
    rng, requests = np.random.default_rng(0), np.arange(2000) // 50
    matched, (s, a) = (rng.random(40) < 0.5)[requests], rng.random((2, 40))[:, requests]

    def removed(groups):
        validator = CrossValidator(groups, matched)
        chances = validator.with_companion({}, {"s": s, "a": a})["s_a_20"]
        return validator.scores(chances)["uncertainty_removed"]

    assert removed(requests) < 0.05
    assert removed(np.arange(2000)) > 0.7  # the control: held out by position, it leaks


@pytest.mark.parametrize(
    ("companion_cost", "prompt_tokens", "words"),
    [
        (0.001, 10, "The best companion, c,"),
        (1, 10, "No companion"),
        (0.02, 9000, "No companion"),
    ],
)
def test_a_perfect_companion_pays_only_while_it_is_cheap(companion_cost, prompt_tokens, words):
    curves = {"target": line(20, 1), "draft": line(0, 0.01)}
    shape = ranking.Shape(prompt_tokens, 100, 64, 5, 512, None)
    unscored = ranking.forecast(np.full(4000, 0.7), Costs(curves), shape)
    certain = (np.random.default_rng(0).random(4000) < 0.7).astype(float)
    costs = Costs({**curves, "companion": line(0, companion_cost)})
    gain = ranking.gain(ranking.forecast(certain, costs, shape), unscored)
    assert words in ranking.advice(unscored, [{"name": "c", **gain}])


def test_bad_input_is_refused(sv, triple, tmp_path):
    (tmp_path / "one.txt").write_text("one\n")
    usual = {**triple, "dtype": "float32", "output": tmp_path / "p.json", "requests": 2}
    for options, words in [
        ({"output": tmp_path}, "not a regular file"),
        ({"trace": tmp_path / "one.txt" / "t.json"}, "Cannot write"),
        ({"prompts": tmp_path / "one.txt"}, "has one prompt"),
        ({"max_tokens": 2}, "raise --max-tokens"),
    ]:
        with pytest.raises(SetupError, match=words):
            sv("calibrate", "--no-chat", **usual | options)
    with pytest.raises(SetupError, match="no draft model"):
        sv("calibrate", target=triple["target"])
    assert [path.name for path in tmp_path.iterdir()] == ["one.txt"]
