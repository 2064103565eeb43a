import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sv_backend import LLM, SamplingParams
from sv_backend.config import Settings
from sv_backend.drafters.ngram import search
from sv_backend.errors import SetupError
from sv_backend.scheduling.blocks import BlockPool
from sv_backend.scheduling.slots import SlotTable
from tests.toys import request


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=30), min_size=1, max_size=3))
def test_search_finds_the_longest_then_latest_match(texts):
    table = SlotTable(BlockPool(1, 4), 3, 32)
    for slot, text in enumerate(texts):
        table.fill(slot, request(text))
    for text, size, end in zip(texts, *search(table, np.arange(len(texts))), strict=True):
        matches = [
            (n, stop)
            for stop in range(1, len(text))
            for n in range(1, min(stop, 12) + 1)
            if text[stop - n : stop] == text[-n:]
        ]
        assert (size, end) == max(matches, default=(0, 0))


@pytest.mark.parametrize("policy", ["auto", "confidence", "sd"])
def test_lookup_gives_the_targets_text(triple, plain, policy):
    llm = LLM(triple["target"], draft="ngram", policy=policy, dtype="float32")
    prompts = ["abcabcabcabcab", "x", "one two one two one"]
    params = [
        SamplingParams(max_tokens=60, temperature=0, guided_regex="(abc){30}"),
        SamplingParams(max_tokens=60, seed=1, ignore_eos=True),
        SamplingParams(max_tokens=60, temperature=0, guided_regex="[0-9 ]{70}"),
    ]
    ours, theirs = llm.generate(prompts, params), plain.generate(prompts, params)
    assert [one.token_ids for one in ours] == [one.token_ids for one in theirs]
    assert policy == "auto" or ours[0].accepted > 20


def test_a_companion_is_refused_beside_lookup():
    with pytest.raises(SetupError, match="not ngram; leave companion out"):
        Settings(target="t", draft="ngram", companion="c")
