import numpy as np
import pytest

from sv_backend import LLM, SamplingParams
from tests.toys import drain, outputs, random_tables, request, toy_engine

SYSTEM = np.random.default_rng(0).integers(8, size=40).tolist()  # ten of the toys' blocks


def fed(engine):
    return {role: model.runtime.tokens_fed for role, model in engine.runners.items()}


def cost(engine, *requests):
    before = fed(engine)
    drain(engine, requests)
    return {role: count - before[role] for role, count in fed(engine).items()}


def ask(question, **params):
    return request([*SYSTEM, question, 1], max_tokens=3, **params)


def test_all_three_models_skip_a_repeated_prefix():
    engine = toy_engine(random_tables(8))
    assert min(cost(engine, ask(1)).values()) > 40
    assert max(cost(engine, ask(2)).values()) < 8


def test_requests_that_arrive_together_read_it_once():
    assert max(cost(toy_engine(random_tables(8)), *map(ask, range(6))).values()) < 40 + 6 * 8


@pytest.mark.parametrize(("common", "saved"), [(7, 0), (8, 8), (27, 24), (32, 32), (49, 48)])
def test_the_target_copies_the_start_of_a_block(plain, common, saved):
    first = list(range(1, 70))
    second = first[:common] + [99] * 9
    params = SamplingParams(seed=0, max_tokens=2, logprobs=0, cache_salt=str(common))
    scheduler = plain._dispatcher.engine.scheduler
    before = scheduler.reused_tokens
    _, ours = plain.generate([first, second], params)
    assert scheduler.reused_tokens - before == saved
    [alone] = plain.generate([second], params.model_copy(update={"cache_salt": f"{common} alone"}))
    assert scheduler.reused_tokens - before == saved and ours.logprobs == alone.logprobs


def test_a_helper_that_never_read_the_prefix_reads_it_later():
    engine = toy_engine(random_tables(8))
    assert cost(engine, ask(1, num_draft_tokens=0))["draft"] == 0
    later = cost(engine, ask(2))
    assert later["target"] < 8 and later["draft"] > 40


@pytest.mark.parametrize(
    ("settings", "salts", "shared"),
    [
        ({}, "aa", True),
        ({}, "ab", False),
        ({}, ["a", None], False),
        ({"prefix_caching": False}, "aa", False),
    ],
)
def test_salts_and_the_setting_keep_requests_apart(settings, salts, shared):
    engine = toy_engine(random_tables(8), **settings)
    _, second = (cost(engine, ask(1, cache_salt=salt)) for salt in salts)
    assert all((count < 8) == shared for count in second.values())


def test_an_aborted_reader_does_not_strand_those_waiting_for_its_blocks():
    engine = toy_engine(random_tables(8), max_prefill_tokens=30)
    engine.add(first := ask(1))
    engine.add(second := ask(2))
    engine.step()
    engine.abort(first)
    for _ in range(5):
        engine.step()
    assert second.output == outputs(toy_engine(random_tables(8)), [ask(2)])[0]


def test_output_is_unchanged_under_eviction_and_preemption(triple):
    """On real attention, where any wrong block changes the logprobs; and with a twin draft,
    whose acceptance would show a wrong block in its own cache."""
    rng = np.random.default_rng(0)
    stems = [rng.integers(1, 257, 100).tolist() for _ in range(3)]
    prompts = [stems[rng.integers(3)][: rng.choice([31, 32, 33, 64, 65, 100])] for _ in range(24)]
    params = [SamplingParams(seed=s, max_tokens=45, logprobs=0) for s in range(24)]
    twins = {"draft": triple["target"], "policy": "sd", "dtype": "float32"}
    llm = LLM(triple["target"], **twins, kv_cache_tokens=288, max_prefill_tokens=40)
    ours = llm.generate(prompts, params)
    wanted = LLM(triple["target"], prefix_caching=False).generate(prompts, params)

    scheduler = llm._dispatcher.engine.scheduler
    assert scheduler.reused_tokens > 300 and scheduler.pool.available == scheduler.pool.count
    for out, reference in zip(ours, wanted, strict=True):
        assert out.token_ids == reference.token_ids
        assert [*out.logprobs[-1].values()] == pytest.approx(
            [*reference.logprobs[-1].values()], abs=1e-4
        )
        assert out.accepted == out.verified or out.finish_reason == "stop"
