from dataclasses import replace

import pytest

from sv_backend.policies.auto.policy import Auto
from sv_backend.startup.assembly import Overrides
from tests.toys import drain, line, random_tables, request, toy_engine

TABLES = {role: 2 * table for role, table in random_tables(24, 0, 0.5).items()}
FREE = {"target": line(1, 0), "draft": line(0.01, 0), "companion": line(0.01, 0)}


def run(requests, curves=FREE, fork=True, tables=TABLES, **settings):
    def policy(context):
        auto = Auto(replace(context, use_siblings=context.use_siblings and fork))
        auto.costs.weights.observe = lambda *_: None
        return auto

    engine = toy_engine(
        tables, curves=curves, overrides=Overrides(policy=policy), policy="auto", **settings
    )
    adopted, commit_sibling = [], engine.runners["target"].commit_sibling
    engine.runners["target"].commit_sibling = lambda *args: (
        adopted.extend(args[1]),
        commit_sibling(*args),
    )
    return drain(engine, requests), len(adopted)


def mixed():
    mixes = [{}, {"temperature": 0, "logprobs": 2}, {"top_k": 2, "logprobs": 0}, {"top_k": 1}]
    mixes += [{"frequency_penalty": 1}, {"stop_token_ids": [3], "min_tokens": 20}]
    return [request([s, 1], s, max_tokens=40 + s, **mixes[s % 6]) for s in range(18)]


def flat(updates, name):
    return [[item for update in each for item in getattr(update, name) or []] for each in updates]


@pytest.mark.parametrize("settings", [{}, {"blocks": 40}, {"overlap": "on"}])
def test_tokens_and_logprobs_are_the_targets(settings):
    ours, adopted = run(mixed(), **settings)
    theirs = drain(toy_engine(TABLES, policy="target"), mixed())
    assert adopted > 10
    assert flat(ours, "tokens") == flat(theirs, "tokens")
    assert flat(ours, "logprobs") == flat(theirs, "logprobs")
    assert all(u.drafted >= u.verified >= u.accepted for each in ours for u in each)


def test_they_save_steps_and_leave_the_draft_in_step_with_the_text():
    def steps(fork):
        requests = [request([s, 1], s, max_tokens=60) for s in range(24)]
        tables = {role: TABLES[role] for role in ("target", "draft")}
        return sum(map(len, run(requests, fork=fork, tables=tables)[0]))

    assert steps(True) < 0.95 * steps(False)


def test_there_are_none_when_rows_are_dear_or_under_rejection():
    assert run(mixed(), {**FREE, "target": line(2, 1)})[1] == 0
    assert run(mixed(), acceptance="rejection")[1] == 0


def test_they_count_towards_the_cap():
    [updates], adopted = run([request([1, 2], max_tokens=60)], max_verify_tokens=7)
    assert max(update.verified for update in updates) == 7 and adopted
