"""Streams one request's text: whole characters only, and no part of a stop string."""

import re
from contextlib import suppress

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from sv_backend.request import GUIDES, Request

_MAX_HELD = 256  # each token re-decodes those held: a run of stray bytes must not grow for ever
_INCOMPLETE = "\ufffd"
_MARKS = re.compile("[\ud800-\udfff]")


class SpecialTokens:
    """A tokenizer's special tokens, and which of them a stop string spells."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder()
        self._by_text = {token.content: index for index, token in added.items() if token.special}
        self.ids = frozenset(self._by_text.values())
        longest_first = sorted(self._by_text, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def spelled_in(self, stop: str) -> list[int]:
        return [self._by_text[text] for text in self._pattern.findall(stop)]

    def marked(self, stop: str) -> str:
        return self._pattern.sub(lambda match: _mark(self._by_text[match[0]]), stop)


def _mark(token: int) -> str:
    """A token's id as two surrogates, which no decoded text and no stop string can hold."""
    return chr(0xD800 + (token >> 10)) + chr(0xDC00 + (token & 0x3FF))


class Detokenizer:
    """One request's text.

    A special token that is left out of the text passes through the stop filter as a mark. So a stop
    string matches it by spelling it whole, and a stop such as "end" does not match inside it.
    """

    def __init__(self, tokenizer: Tokenizer, special: SpecialTokens, request: Request) -> None:
        params = request.params
        self._skipped = special.ids if params.skip_special_tokens else frozenset()
        self._stop_ids = request.stop_ids
        self._marks = {t: _mark(t) for stop in params.stop for t in special.spelled_in(stop)}
        self._filter = StopFilter(tuple({*params.stop, *map(special.marked, params.stop)}))
        # A guide matched every byte of the output, a space at the start of the text included.
        guided = any(getattr(params, name) is not None for name in GUIDES)
        mid_text = guided or any(token not in self._skipped for token in request.prompt)
        self._decoder = Decoder(tokenizer, mid_text)

    @property
    def stopped(self) -> bool:
        return self._filter.stopped

    def push(self, token: int, armed: bool, last: bool) -> str:
        """The text that this token lets out. The `last` one also lets out all that was held."""
        hidden = token in self._skipped or token in self._stop_ids
        piece = self._marks.get(token, "") if hidden else self._decoder.push(token)
        text = self._filter.push(piece, armed)
        if last and not self._filter.stopped:
            text += self._filter.push(self._decoder.flush(), armed) + self._filter.held
        return _MARKS.sub("", text) if self._marks else text


class Decoder:
    """Tokens to text, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer, mid_text: bool) -> None:
        self._tokenizer = tokenizer
        # SentencePiece drops the space that starts a text, so mid-text a token must come first. Any
        # with whole characters will do; the prompt's last may hold only part of one.
        texts = ((token, self._decode([token])) for token in range(tokenizer.get_vocab_size(False)))
        whole = ([token] for token, text in texts if text and _INCOMPLETE not in text)
        self._lead = next(whole, [])
        self._restart(self._lead if mid_text else [])

    def _restart(self, context: list[int]) -> None:
        self._stream = DecodeStream(context, skip_special_tokens=False)
        self._context = context  # the tokens behind the last text given out
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        # The library raises when a stray byte makes a byte-fallback decoder re-read a character.
        with suppress(Exception):
            if text := self._stream.step(self._tokenizer, token):
                self._context, self._held = self._held, []
            if len(self._held) < _MAX_HELD:
                return text or ""
        text = self._decode(self._lead + self._held)[len(self._decode(self._lead)) :]
        self._restart(self._lead)
        return text

    def flush(self) -> str:
        """The whole characters among the tokens still held."""
        before = self._decode(self._context)
        text = self._decode(self._context + self._held)
        return text[len(before) :].rstrip(_INCOMPLETE) if text.startswith(before) else ""

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))


class StopFilter:
    """Passes text through, holding back whatever might turn out to begin a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self.held = ""
        self.stopped = False

    def push(self, piece: str, armed: bool) -> str:
        """While not `armed`, a stop string that ends in this piece is ordinary text."""
        text = self.held + piece
        if armed:
            starts = [(text.find(s, max(0, len(self.held) - len(s) + 1)), s) for s in self._stops]
            # The first to be completed, as if the text came a character at a time.
            if found := [(at + len(s), at) for at, s in starts if at >= 0]:
                self.stopped, self.held = True, ""
                return text[: min(found)[1]]
        keep = min((_open_start(text, stop) for stop in self._stops), default=len(text))
        self.held = text[keep:]
        return text[:keep]


def _open_start(text: str, stop: str) -> int:
    """Where the longest tail of `text` that could grow into `stop` begins."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
