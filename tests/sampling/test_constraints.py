import json
import re
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from sv_backend import LLM, GenerationError, RequestError, SamplingParams
from tests.toys import stock_model

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "tags": {"enum": ["a", "b"]}},
    "required": ["name", "tags"],
    "additionalProperties": False,
}
GUIDES = [
    ({"guided_json": SCHEMA}, lambda text: json.loads(text)["tags"] in "ab"),
    ({"guided_regex": r"[0-9]{3}-[a-f]{2,9}é"}, re.compile(r"[0-9]{3}-[a-f]{2,9}é").fullmatch),
    ({"guided_grammar": 'root ::= "(" root ")" | "x" | "y"'}, re.compile(r"\(*[xy]\)*").fullmatch),
    ({"guided_grammar": 'start: "no" | "yes" "!"+'}, re.compile("no|yes!+").fullmatch),
]


@pytest.mark.parametrize(("guide", "valid"), GUIDES, ids=["json", "regex", "gbnf", "lark"])
def test_guided_output_is_valid_and_equals_plain_decoding(llm, twin, plain, guide, valid):
    params = [SamplingParams(seed=s, max_tokens=120, temperature=2, **guide) for s in range(8)]
    prompts, params = ["```json"] * 9, [*params, SamplingParams(seed=0)]
    wanted = plain.generate(prompts, params)
    assert all(out.finish_reason == "stop" and valid(out.text) for out in wanted[:-1])
    for engine in (llm, twin):
        results = engine.generate(prompts, params)
        assert [out.token_ids for out in results] == [out.token_ids for out in wanted]
    # The twin only keeps up if the draft is held to the grammar too.
    assert all(out.accepted >= (len(out.token_ids) - 1) * 5 // 6 for out in results)


def test_guided_samples_follow_the_masked_law_under_rejection(triple):
    llm, samples = LLM(**triple, acceptance="rejection", dtype="float32"), 1500
    params = [SamplingParams(seed=s, temperature=2, guided_regex="[ab]{3}") for s in range(samples)]
    counts = Counter(out.text for out in llm.generate(["q"] * samples, params))
    model, letters = stock_model(triple["target"]), llm.tokenizer.encode("ab")
    chances = []
    for text in counts:
        rows = model(torch.tensor([llm.tokenizer.encode("q" + text)])).logits[0, :3, letters]
        p = (rows.double() / 2).softmax(1)
        chances.append(p[range(3), ["ab".index(letter) for letter in text]].prod().item())
    assert len(counts) == 8
    assert chisquare(list(counts.values()), [c * samples for c in chances]).pvalue > 1e-3
    assert chisquare(list(counts.values())).pvalue < 1e-6, "the test can tell laws apart"


def chained_rules(count):
    return "start: a0\n" + "".join(f"a{i}: a{i + 1}\n" for i in range(count)) + f'a{count}: "1"'


def chained_references(count):
    links = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(count)}
    return {"$ref": "#/$defs/a0", "$defs": {**links, f"a{count}": {"const": 1}}}


def test_the_longest_chains_allowed_do_not_overflow_the_stack(twin):
    guides = {"guided_grammar": chained_rules(998)}, {"guided_json": chained_references(199)}
    assert [twin.generate("q", SamplingParams(**guide))[0].text for guide in guides] == ["1", "1"]


def test_banning_a_newline_leaves_the_space(twin):
    assert twin.generate("q", SamplingParams(guided_regex="a b", bad_words="\n"))[0].text == "a b"


def test_a_finished_grammar_ends_the_output_whatever_else_is_set(twin):
    params = SamplingParams(guided_regex="ab", min_tokens=9, ignore_eos=True)
    [out] = twin.generate("q", params)
    assert (out.text, out.finish_reason) == ("ab", "stop")


def test_bad_words_are_never_completed_even_inside_a_block(twin, plain):
    params = {"guided_regex": "[ab]{40}", "max_tokens": 50, "seed": 1, "temperature": 9}
    assert "aba" in plain.generate("q", SamplingParams(**params))[0].text
    [out], [wanted] = (
        e.generate("q", SamplingParams(**params, bad_words="aba")) for e in (twin, plain)
    )
    assert out.text == wanted.text and "aba" not in out.text and "ab" in out.text


def test_logit_bias_steers_and_min_tokens_still_holds(twin):
    [x], eos = twin.tokenizer.encode("x"), twin.tokenizer.eos_token_id
    [out] = twin.generate(
        "q", SamplingParams(logit_bias={x: 50, eos: 100}, min_tokens=8, logprobs=0)
    )
    assert out.text == "x" * 8 and out.logprobs[0][x] < -0.1


def test_rules_that_leave_no_token_fail_that_request_alone(llm):
    params = [SamplingParams(guided_regex="ab", bad_words=["b"]), SamplingParams(ignore_eos=True)]
    with pytest.raises(GenerationError, match=r"Prompt 0: .*bad_words") as caught:
        llm.generate(["q", "q"], params)
    assert len(caught.value.outputs[1].token_ids) == 16


@pytest.mark.parametrize(
    "params",
    [
        {"guided_json": "{not json"},
        {"guided_json": {"type": "nonsense"}},
        {"guided_json": " " * 70_000},
        {"guided_regex": "(open"},
        {"guided_grammar": "root ::= missing"},
        {"guided_regex": "a", "guided_json": "{}"},
        {"guided_json": {"enum": {1, 2}}},
        {"guided_json": {"type": "string", "pattern": "a?" * 9000}},
        {"guided_regex": "a?" * 30_000},
        {"guided_regex": r"[^\s\S]"},
        {"guided_grammar": chained_rules(3000)},
        {"guided_json": chained_references(1000)},
        {"logit_bias": {999: 1}},
        {"num_draft_tokens": 1000},
        {"num_draft_tokens": -1},
    ],
    ids=range(15),
)
def test_bad_rules_are_refused_by_name(llm, params):
    with pytest.raises(RequestError, match=next(iter(params))) as caught:
        llm.generate("q", SamplingParams(**params))
    assert "\n" not in str(caught.value)
