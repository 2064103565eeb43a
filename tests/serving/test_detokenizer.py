import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from sv_backend.serving.detokenizer import Decoder, StopFilter
from tests.toys import byte_tokenizer

BYTES = byte_tokenizer().backend_tokenizer
TEXT = st.text("ab 𠮷龘🦙é\n\ufffd", max_size=12)


def pieces(tokenizer, tokens, mid_text=True):
    decoder = Decoder(tokenizer, mid_text)
    return [*map(decoder.push, tokens), decoder.flush()]


@given(TEXT)
def test_characters_come_out_whole(text):
    chunks = pieces(BYTES, BYTES.encode(text + ".").ids)
    assert "".join(chunks) == text + "."


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_character_cut_off_by_the_length_limit_is_dropped(cut):
    assert "".join(pieces(BYTES, BYTES.encode("ok 🦙").ids[:-cut])) == "ok "


def test_whole_characters_in_the_last_token_survive_a_cut_one():
    tokenizer = Tokenizer(models.BPE({"okĠð": 0}, []))  # "ok ", then the first byte of four
    tokenizer.decoder = decoders.ByteLevel()
    assert pieces(tokenizer, [0]) == ["", "ok "]


@pytest.fixture
def sentencepiece():
    tokens = ["▁Hello", "▁world", "<0xC3>", "<0xA9>", "<0xFF>"]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def test_spaces_are_kept_the_first_included(sentencepiece):
    assert "".join(pieces(sentencepiece, [1, 2, 3, 0])) == " worldé Hello"
    assert "".join(pieces(sentencepiece, [1, 0], mid_text=False)) == "world Hello"


def test_a_long_run_of_stray_bytes_is_let_go_as_it_comes():
    stray, letter = BYTES.encode("é").ids[1], BYTES.encode("a").ids
    chunks = pieces(BYTES, [stray] * 1000 + letter)
    assert "".join(chunks) == "\ufffd" * 1000 + "a" and max(map(len, chunks)) <= 256


def test_the_space_after_a_long_run_of_stray_bytes_is_kept(sentencepiece):
    assert "".join(pieces(sentencepiece, [4] * 256 + [1])) == "\ufffd" * 256 + " world"


def test_a_stray_byte_does_not_break_the_stream(sentencepiece):
    assert "".join(pieces(sentencepiece, [2, 3, 4, 1, 0])) == "é\ufffd world Hello"


@given(
    st.lists(st.text("abc", max_size=4), max_size=8),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_text_ends_before_the_first_stop_string_however_it_is_chunked(chunks, stops):
    text, stop_filter, sent = "".join(chunks), StopFilter(tuple(stops)), ""
    for chunk in chunks:
        sent += stop_filter.push(chunk, match_stops=True)
        if stop_filter.stopped:
            break
        assert not stop_filter.held or any(stop.startswith(stop_filter.held) for stop in stops)
    ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert stop_filter.stopped == bool(ends)
    assert sent + stop_filter.held == (text[: min(ends)[1]] if ends else text)


def test_stop_strings_are_plain_text_until_matching_starts():
    stop_filter = StopFilter(("ab",))
    assert stop_filter.push("ab a", match_stops=False) == "ab "
    assert stop_filter.push("b", match_stops=True) == "" and stop_filter.stopped
