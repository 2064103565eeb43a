from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special, stats

from sv_backend import SamplingParams, SetupError
from sv_backend.bench.arms import local_specs
from sv_backend.bench.baselines import SmartSpec, Staged, Svip
from sv_backend.bench.compare import Workload, compare
from sv_backend.bench.local import as_prompts, named_arm
from sv_backend.bench.meters import WatchedRuntime
from sv_backend.config import Settings
from sv_backend.startup.assembly import Overrides
from sv_backend.startup.loading import load_models
from tests.sampling.test_exactness import p_value
from tests.toys import drain, line, random_tables, request, toy_engine


@pytest.fixture(scope="module")
def bench(triple):
    base = Settings(**triple, dtype="float32", max_batch_size=4, draft_length=3)
    loaded = load_models(base)
    loaded.curves = {"target": line(4, 1), "draft": line(0, 0.1), "companion": line(0, 0.1)}
    prompts = as_prompts(["one", "two " * 20, "three", "four", "five"], loaded)

    def run(names, temperature=0, **changes):
        specs = local_specs(names, base.replace(**changes))
        params = SamplingParams(max_tokens=20, temperature=temperature, ignore_eos=True)
        arms = {name: named_arm(spec, loaded) for name, spec in specs.items()}
        rows = compare(arms, Workload(prompts, params, [3], 1, 5), lambda _: None)
        return {row["arm"]: row for row in rows}

    return SimpleNamespace(run=run, base=base, loaded=loaded)


@pytest.mark.parametrize(
    ("temperature", "changes", "arms"),
    [(0, {}, 11), (0.8, {"overlap": "on"}, 11), (0, {"acceptance": "rejection"}, 9)],
)
def test_every_arm_gives_the_targets_tokens(bench, temperature, changes, arms):
    rows = bench.run([], temperature, **changes)
    assert len(rows) == arms and {row["baseline"] for row in rows.values()} == {"target"}
    assert all(row["same_output"] == 5 and row["tokens"] == 100 for row in rows.values())
    assert all(row["accepted"] for name, row in rows.items() if name not in ("target", "auto"))


def test_a_watched_runtime_still_takes_trees(bench):
    watched = WatchedRuntime(target := bench.loaded.runtimes["target"])
    assert watched.info.max_tree_nodes and watched.copy_kv == target.copy_kv


def test_the_oracle_wastes_nothing_and_misses_nothing(bench):
    sd, oracle, sv = bench.run(["sd:3", "oracle", "sv"], 0.8).values()
    assert oracle["verified"] == oracle["accepted"] == sd["accepted"] < sd["verified"]
    assert oracle["target_tokens_wasted"] == 0 < sd["target_tokens_wasted"]
    assert oracle["target_tokens_per_token"] == 1
    assert sum(n * count for n, count in enumerate(sv["verify_lengths"])) == sv["verified"]
    judged = sum(count for count, *_ in sv["reliability"])
    assert sum(cell[2] for cell in sv["agreement"]) == judged >= sv["accepted"]


def updates(policy, tables, requests=4, **settings):
    engine = toy_engine(tables, overrides=Overrides(policy=policy), **settings)
    ran = drain(engine, [request([1, 2], seed, max_tokens=50) for seed in range(requests)])
    return [update for steps in ran for update in steps[1:]]


def test_svip_stops_where_the_draft_is_unsure():
    table = np.zeros((6, 6, 6))
    for token in range(5):  # sure of the next token, except after a 5
        table[:, token, token + 1] = 30
    steps = updates(Svip, {"target": table, "draft": table})
    assert all(5 not in step.tokens[: step.drafted - 1] for step in steps if step.drafted)
    assert {step.drafted for step in steps} >= {1, 2, 3, 4}


def test_svip_samples_follow_the_target_law_under_rejection():
    tables = random_tables(3)
    entropy = stats.entropy(special.softmax(tables["draft"], 2), axis=2)
    assert 0.2 < (entropy > 0.9**2).mean() < 0.8  # the threshold must matter
    stopping = Overrides(policy=lambda context: Svip(context, 0.9))
    sizes = {"blocks": 4096, "max_batch_size": 1024, "max_prefill_tokens": 4096}
    engine = toy_engine(
        tables, overrides=stopping, acceptance="rejection", max_verify_tokens=700, **sizes
    )
    assert p_value(engine, tables, {}) > 1e-3


def test_smartspec_drafts_less_as_acceptance_falls_or_load_rises():
    def mean_depth(noise, requests):
        tables = random_tables(12, draft_noise=noise)
        steps = updates(SmartSpec, tables, requests, target_cost=line(20, 1))
        return np.mean([step.drafted for step in steps])

    assert mean_depth(0.1, 1) > mean_depth(10, 1) + 1
    assert mean_depth(0.1, 1) > mean_depth(0.1, 60) + 1


def test_a_perfect_companion_stages_only_tokens_that_are_accepted():
    steps = updates(Staged, random_tables(8, companion_noise=0))
    assert all(step.accepted == step.verified for step in steps)
    assert {step.verified for step in steps} >= {1, 2, 3}


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("staged", {"acceptance": "rejection"}, "would not be exact"),
        ("oracle", {"acceptance": "rejection"}, "use coupled"),
        ("staged", {"companion": None}, "needs a companion"),
        ("svip", {"draft": "ngram", "companion": None}, "entropy"),
        ("sd:0", {}, "draft_length=0"),
        ("sd:2:1", {}, "There is no arm"),
        ("fast", {}, "There is no arm"),
    ],
)
def test_impossible_arms_are_refused(bench, name, changes, words):
    with pytest.raises(SetupError, match=words):
        local_specs([name], bench.base.replace(**changes))
