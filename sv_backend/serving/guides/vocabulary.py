"""A tokenizer as llguidance sees it: the bytes of each token, and the tokens of forced text.

llguidance's own conversion knows no Unigram decoder, takes every added token in angle brackets for
a special one, and holds the GIL while it serialises and parses the tokenizer twice.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from sv_backend.errors import RequestError

# The byte-level alphabet writes these bytes as themselves, and the others from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_OTHERS = sorted(set(range(256)) - _PRINTABLE)
_BYTE_LEVEL = {byte: byte for byte in _PRINTABLE} | dict(enumerate(_OTHERS, 0x100))
_BYTE_LEVEL |= dict.fromkeys(_OTHERS, 0xFFFD)  # outside the alphabet, so Latin-1 must refuse them
_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")
_LOOKAHEAD = 8  # llguidance forces only the first token, having dropped at most the last four


def convert(tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> LLTokenizer:
    """The result's token masks may be wider than `vocab_size`."""
    if not eos_ids:
        raise RequestError("The target has no end-of-sequence token, so it cannot be guided.")
    wrapper = TokenizerWrapper(_Vocabulary(tokenizer, vocab_size, eos_ids))
    # Two calls, since each holds the GIL: other threads run in between.
    unsliced = LLTokenizer(wrapper, eos_token=sorted(eos_ids), slices=[])
    return unsliced.with_slices(LLTokenizer.general_slices())


class _Vocabulary:
    """What `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(eos_ids)
        added, to_bytes = tokenizer.get_added_tokens_decoder(), _token_to_bytes(tokenizer)
        special = {index for index, token in added.items() if token.special} | eos_ids
        self.special_token_ids = sorted(special)
        names = list(map(tokenizer.id_to_token, range(max(vocab_size, *(i + 1 for i in special)))))
        self.tokens = [to_bytes(name) if name else b"" for name in names]
        self._texts = self.tokens.copy()
        for index in special:
            self.tokens[index], self._texts[index] = (names[index] or "").encode(), b""

        # Of two tokens with one text the later wins, and byte-fallback tokens come first.
        self._ids = {text: index for index, text in enumerate(self._texts)}
        # llguidance needs a token for every byte. One past the target's is never sampled.
        for byte in (bytes([value]) for value in range(0xFF)):
            if byte not in self._ids:
                self._ids[byte] = len(self.tokens)
                self.tokens.append(byte)
        self._longest = max(map(len, self._ids))

    def __call__(self, text: bytes) -> list[int]:
        """The tokenizer's own tokens, as far back from the end as they spell the text.

        They may not all: it can add a space in front, normalise, or find a special token.
        """
        start = text[: _LOOKAHEAD * self._longest].decode(errors="ignore")
        text, tail = start.encode(), []
        for token in reversed(self._tokenizer.encode(start, add_special_tokens=False).ids):
            piece = self._texts[token] if token < len(self._texts) else b""
            if not piece or not text.endswith(piece):
                break
            text = text[: -len(piece)]
            tail.append(token)
        return [*self._longest_matches(text), *reversed(tail)]

    def _longest_matches(self, text: bytes) -> Iterator[int]:
        while text:
            piece = text[: self._longest]
            while piece not in self._ids:
                piece = piece[:-1]
            yield self._ids[piece]
            text = text[len(piece) :]


def _token_to_bytes(tokenizer: Tokenizer) -> Callable[[str], bytes]:
    """From a token's name to the bytes that it adds in the middle of a text."""
    decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {"type": None}
    stages = {stage["type"]: stage for stage in _stages(decoder)}
    if "ByteLevel" in stages:
        return _byte_level
    fallback = "ByteFallback" in stages
    if "Metaspace" in stages:
        space = stages["Metaspace"]["replacement"]
    elif stages.get("Replace", {}).get("content") == " ":
        space = stages["Replace"]["pattern"].get("String", " ")
    elif fallback:
        space = " "
    else:
        raise RequestError(
            f"The target's tokenizer has a decoder of type {decoder['type']}, so it cannot be "
            "guided; guides need a byte-level or SentencePiece tokenizer."
        )

    def sentencepiece(name: str) -> bytes:
        if fallback and name.startswith("<0x") and (match := _FALLBACK.fullmatch(name)):
            return bytes.fromhex(match[1])
        return name.replace(space, " ").encode()

    return sentencepiece


def _stages(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder["type"] != "Sequence":
        return [decoder]
    return [stage for inner in decoder["decoders"] for stage in _stages(inner)]


def _byte_level(name: str) -> bytes:
    try:
        return name.translate(_BYTE_LEVEL).encode("latin-1")
    except UnicodeEncodeError:  # an added token, which the decoder passes through
        return name.encode()
