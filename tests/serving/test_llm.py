from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from sv_backend import LLM, GenerationError, RequestError, SamplingParams, SetupError
from tests.toys import EOS, stock_greedy, stock_model

PROMPT = "Once upon a time"


def greedy(**params):
    return SamplingParams(**{"temperature": 0, "max_tokens": 24, "ignore_eos": True, **params})


@pytest.fixture(scope="module")
def reference(plain):
    return plain.generate(PROMPT, greedy())[0]


@pytest.mark.parametrize("n", range(12))
def test_a_stop_token_inside_an_accepted_block(twin, reference, n):
    stop = reference.token_ids[n]
    wanted = reference.token_ids[: reference.token_ids.index(stop) + 1]
    params = greedy(stop_token_ids=[stop], logprobs=0)
    [out], deltas = twin.generate(PROMPT, params), list(twin.stream(PROMPT, params))
    assert (out.token_ids, out.finish_reason, len(out.logprobs)) == (wanted, "stop", len(wanted))
    assert out.accepted < len(wanted)
    assert [token for delta in deltas for token in delta.token_ids] == wanted
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["stop"]


def test_eos_ends_a_request_unless_ignored(twin):
    def run(**extra):
        params = [SamplingParams(temperature=50, seed=s, max_tokens=99, **extra) for s in range(12)]
        return twin.generate([PROMPT] * 12, params)

    ended = [(a, b) for a, b in zip(run(), run(ignore_eos=True), strict=True) if EOS in b.token_ids]
    assert ended
    for stopped, full in ended:
        assert stopped.token_ids == full.token_ids[: full.token_ids.index(EOS) + 1]
        assert (stopped.finish_reason, full.finish_reason) == ("stop", "length")
        assert "<eos>" not in stopped.text + full.text


@pytest.mark.parametrize("n", range(1, 14))
def test_max_tokens_is_exact_and_the_counts_agree(twin, reference, n):
    deltas = list(twin.stream(PROMPT, greedy(max_tokens=n, logprobs=1)))
    [out] = twin.generate(PROMPT, greedy(max_tokens=n, logprobs=1))
    assert (out.token_ids, out.finish_reason) == (reference.token_ids[:n], "length")
    assert len(out.logprobs) == n
    assert out.drafted == out.verified == out.accepted == n - len(deltas)


@pytest.mark.parametrize(
    "params",
    [
        {"frequency_penalty": 2},
        {"frequency_penalty": -2},
        {"presence_penalty": -1.5},
        {"repetition_penalty": 0.5},
    ],
)
def test_penalties_count_every_token_of_a_block(twin, plain, params):
    prompt = "go go go go go go"
    [out], [wanted] = (engine.generate(prompt, greedy(**params)) for engine in (twin, plain))
    assert out.token_ids == wanted.token_ids != plain.generate(prompt, greedy())[0].token_ids
    assert out.accepted == out.drafted > 0


def test_repetition_penalty_and_min_tokens_match_transformers(twin, triple, reference):
    model, ids = stock_model(triple["target"]), twin.tokenizer.encode(PROMPT)
    [out] = twin.generate(PROMPT, greedy(repetition_penalty=1.8, ignore_eos=False))
    assert out.token_ids == stock_greedy(model, ids, 24, repetition_penalty=1.8)

    stop = reference.token_ids[3]
    for least in (3, 4, 10):
        [out] = twin.generate(PROMPT, greedy(stop_token_ids=[stop], min_tokens=least))
        assert out.token_ids == stock_greedy(
            model, ids, 24, min_new_tokens=least, eos_token_id=stop
        )
        assert len(out.token_ids) > least


@pytest.mark.parametrize("acceptance", ["coupled", "rejection"])
def test_logprobs_are_the_targets_after_many_rollbacks(triple, acceptance):
    llm = LLM(**triple, dtype="float32", policy="sd", acceptance=acceptance)
    params = SamplingParams(temperature=0.8, max_tokens=200, logprobs=3, ignore_eos=True, seed=0)
    out, other = llm.generate([PROMPT, "x"], [params, SamplingParams()])
    assert other.logprobs is None and 0 < out.accepted < out.verified

    ids = torch.tensor([llm.tokenizer.encode(PROMPT) + out.token_ids])
    rows = stock_model(triple["target"])(ids).logits[0, -201:-1].log_softmax(1)
    for token, entry, row in zip(out.token_ids, out.logprobs, rows, strict=True):
        assert set(entry) == {token, *row.topk(3).indices.tolist()}
        assert list(entry.values()) == pytest.approx(row[list(entry)].tolist(), abs=1e-3)


def test_a_seed_gives_one_text_alone_in_a_crowd_and_without_speculation(llm, plain):
    params = SamplingParams(seed=7, max_tokens=30)
    [alone] = llm.generate(PROMPT, params)
    crowd = llm.generate([PROMPT] * 16, [SamplingParams(max_tokens=30)] * 15 + [params])
    assert alone.token_ids == crowd[-1].token_ids == plain.generate(PROMPT, params)[0].token_ids
    assert len({out.text for out in crowd}) > 12


def test_a_stop_string_inside_a_block_ends_text_and_tokens_together(twin, plain):
    sampled = {"seed": 3, "max_tokens": 60, "ignore_eos": True}
    [full] = plain.generate(PROMPT, SamplingParams(**sampled))
    for at in range(5, 20):
        stop = full.text[at : at + 2]
        params = SamplingParams(**sampled, stop=stop)
        [out], [wanted] = (engine.generate(PROMPT, params) for engine in (twin, plain))
        assert (out.text, out.finish_reason) == (full.text[: full.text.index(stop)], "stop")
        assert out.token_ids == wanted.token_ids
        assert "".join(delta.text for delta in twin.stream(PROMPT, params)) == out.text


def test_prompt_forms_and_chat(llm):
    messages = [{"role": "user", "content": "Hi"}]
    ids = llm.tokenizer.encode("[user]Hi[assistant]")
    results = [
        *llm.generate(["[user]Hi[assistant]", ids, np.array(ids)], greedy()),
        *llm.generate(ids, greedy()),
        *llm.chat(messages, greedy()),
        *llm.chat([messages, messages], greedy()),
    ]
    assert len(results) == 7 and len({tuple(out.token_ids) for out in results}) == 1
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("", "empty"),
        ("x" * 256, "256 tokens, but max_model_len is 256"),
        ("x" * 10**7, "10000000 characters"),
        ([1, 257], "token id 257; use ids from 0 to 256"),
        ([-1], "token id -1"),
        ([1.5], "a string or a list of token ids"),
        (b"bytes", "a string or a list of token ids"),
        ("\ud800", "not valid Unicode"),
    ],
    ids=range(8),
)
def test_a_bad_prompt_is_named_and_nothing_starts(llm, prompt, words):
    with pytest.raises(RequestError, match=f"Prompt 1: .*{words}"):
        llm.generate(["fine", prompt])
    assert not llm._dispatcher.engine.busy


@pytest.mark.parametrize(
    "params",
    [
        {"max_tokens": 0},
        {"min_tokens": 17, "max_tokens": 16},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_k": -2},
        {"top_p": 0},
        {"min_p": 2},
        {"seed": 2**64},
        {"stop": [""]},
        {"stop": ["x"] * 65},
        {"repetition_penalty": 0},
        {"presence_penalty": 3},
        {"logprobs": 21},
        {"best_of": 2},
    ],
)
def test_a_bad_parameter_is_named_in_one_line(params):
    with pytest.raises(RequestError, match=next(iter(params))) as caught:
        SamplingParams(**params)
    assert "\n" not in str(caught.value)


def test_threads_and_open_streams_share_the_engine(llm, reference):
    paused, dropped = llm.stream(PROMPT, greedy()), llm.stream(PROMPT, greedy(max_tokens=200))
    tokens = next(paused).token_ids
    next(dropped)
    dropped.close()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: llm.generate(PROMPT, greedy())[0].token_ids, range(6)))
    assert results == [reference.token_ids] * 6
    assert not llm._dispatcher.engine.busy
    assert tokens + [token for delta in paused for token in delta.token_ids] == reference.token_ids


def test_an_interrupted_step_leaves_the_engine_usable(llm, reference, monkeypatch):
    stream = llm.stream(PROMPT, greedy())
    next(stream)

    def interrupt(batch):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._dispatcher.engine.models["target"].runtime, "forward", interrupt)
        llm.generate(PROMPT)
    with pytest.raises(GenerationError, match="cut short"):
        list(stream)
    assert llm.generate(PROMPT, greedy())[0].token_ids == reference.token_ids


def test_a_closed_llm_says_so(triple):
    with LLM(triple["target"]) as llm:
        pass
    with pytest.raises(SetupError, match="closed"):
        llm.generate(PROMPT)
