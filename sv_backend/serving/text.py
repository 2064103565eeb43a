"""Streams one request's text: whole characters only, and no part of a stop string."""

from contextlib import suppress

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_CONTEXT = 8  # prompt tokens that tell the decoder whether the output starts with a space
_MAX_HELD = 256  # each token re-decodes those held: a run of stray bytes must not grow for ever
_INCOMPLETE = "\ufffd"


class Decoder:
    """Tokens to text, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        context = prompt[-_CONTEXT:]
        while _INCOMPLETE in tokenizer.decode(context):  # either end may cut a character
            context = context[1:]
        self._restart(context)

    def _restart(self, context: list[int]) -> None:
        self._stream = DecodeStream(context, skip_special_tokens=True)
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
        text = self._tokenizer.decode(self._held)
        self._restart([] if text.endswith(_INCOMPLETE) else self._held if text else self._context)
        return str(text)

    def flush(self) -> str:
        """The whole characters among the tokens still held."""
        before = self._tokenizer.decode(self._context)
        text: str = self._tokenizer.decode(self._context + self._held)
        return text[len(before) :].rstrip(_INCOMPLETE) if text.startswith(before) else ""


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
