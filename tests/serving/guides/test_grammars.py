"""Compiling: its bounds, its threads, its cache, and the tokens that a guide can name."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from sv_backend import RequestError, SamplingParams
from sv_backend.serving.guides.grammars import Grammars
from tests.toys import EOS, byte_tokenizer

TOKENIZER = byte_tokenizer()
TOKENIZER.add_tokens(["<think>", "é ñ"])
TOKENIZER.add_tokens(["<|call|>"], special_tokens=True)
THINK, ACCENTS, CALL = 257, 258, 259


@pytest.fixture(scope="module")
def grammars():
    return Grammars(TOKENIZER, len(TOKENIZER) + 4, frozenset([EOS]))


def first_tokens(grammars, limit=99, **guide):
    """The output of always taking the highest id allowed, among the first 264."""
    guide, output = grammars.guide(SamplingParams(**guide)), []
    while len(output) < limit and EOS not in output[-1:]:
        output.append((int.from_bytes(guide.mask(output, ()), "little") % 2**264).bit_length() - 1)
    return output


@pytest.mark.parametrize(
    ("guide", "tokens"),
    [
        ({"guided_regex": "<think>é ñ"}, [THINK, ACCENTS]),
        ({"guided_grammar": 'root ::= "<think>"'}, [THINK]),
        (
            {"guided_grammar": 'start: <think> "<think>" /<think>/ <|call|>  # <no>'},
            [THINK] * 3 + [CALL],
        ),
        ({"guided_regex": r"<\|call\|>"}, [TOKENIZER.encode(letter)[0] for letter in "<|call|>"]),
    ],
)
def test_added_tokens_are_text_unless_special(grammars, guide, tokens):
    assert first_tokens(grammars, **guide) == [*tokens, EOS]


def test_a_long_literal_is_forced_whole(grammars):
    assert first_tokens(grammars, 400, guided_regex="(aé){99}") == [
        *TOKENIZER.encode("aé" * 99),
        EOS,
    ]


def small(decoder):
    pieces = ["</s>", "▁", "a", "b", "▁a", "ab", "▁ab"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoder
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")
    return Grammars(wrapped, len(pieces), frozenset([0]))


def test_forced_text_gains_no_space_and_loses_no_character():
    grammars = small(decoders.Metaspace())
    assert first_tokens(grammars, guided_regex="ab ab") == [5, 6, 0]
    assert first_tokens(grammars, guided_regex=" ab") == [6, 0]
    assert grammars.guide(SamplingParams(guided_regex="zab")).mask([], ())[0] & 0x7F == 0


def test_a_tokenizer_that_cannot_be_guided_is_named():
    with pytest.raises(RequestError, match="WordPiece"):
        first_tokens(small(decoders.WordPiece()), guided_regex="a")


def deep_schema():
    """Within every limit on size, but too deep for llguidance's stack."""
    definitions = {"199": {"const": 1}}
    for link in range(199):
        schema = {"$ref": f"#/$defs/{link + 1}"}
        for _ in range(25):
            schema = {"items": schema}
        definitions[str(link)] = schema
    return {"$ref": "#/$defs/0", "$defs": definitions}


@pytest.mark.parametrize(
    ("schema", "seconds", "cause"),
    [(deep_schema(), 60, "nested too deeply"), ({"multipleOf": 2**24}, 0.2, "more than 0.2 s")],
    ids=["stack", "time"],
)
def test_a_guide_that_would_crash_or_hang_is_refused(grammars, monkeypatch, schema, seconds, cause):
    with monkeypatch.context() as patch:
        patch.setattr("sv_backend.serving.guides.compiler_pool.MAX_SECONDS", seconds)
        with pytest.raises(RequestError, match=cause):
            grammars.guide(SamplingParams(guided_json=schema))
    assert first_tokens(grammars, guided_json={"const": len(cause)})[-1] == EOS


def test_a_definition_may_be_used_any_number_of_times(grammars):
    schema = {"prefixItems": [{"$ref": "#/$defs/a"}] * 300, "$defs": {"a": {"const": 1}}}
    assert grammars.guide(SamplingParams(guided_json=schema))


def test_a_guide_is_compiled_once_and_holds_up_no_other(grammars, monkeypatch):
    entered, gate, compiled = threading.Event(), threading.Event(), []
    translate = grammars._compilers.translate

    def gated(name, text, added):
        compiled.append(text)
        if text == "(slow":
            entered.set()
            assert gate.wait(60)
        return translate(name, text, added)

    monkeypatch.setattr(grammars._compilers, "translate", gated)
    with ThreadPoolExecutor(8) as pool:
        submit = lambda text: pool.submit(grammars.guide, SamplingParams(guided_regex=text))  # noqa: E731
        slow = [submit("(slow") for _ in range(4)]
        try:
            assert entered.wait(60)
            assert all(future.result(60) for future in [submit("fast") for _ in range(4)])
        finally:
            gate.set()
    assert all(isinstance(future.exception(), RequestError) for future in slow)
    assert compiled == ["(slow", "fast"]


def test_a_broken_lexer_is_not_handed_out_again(grammars):
    params = SamplingParams(guided_regex="x|qa{1000000}")
    breaker, output = grammars.guide(params), TOKENIZER.encode("q")
    assert breaker.mask([], ()) and breaker.mask(output, ()) is None
    assert grammars.guide(params).mask([], ())
    breaker.close()


def test_compilers_are_replaced_when_lost_and_end_with_their_owner():
    grammars = small(decoders.Metaspace())
    first_tokens(grammars, guided_regex="a")
    [lost] = grammars._compilers._idle
    lost.kill()
    lost.wait()
    first_tokens(grammars, guided_regex="b")
    [process] = grammars._compilers._idle
    del grammars
    gc.collect()
    assert process.returncode is not None
