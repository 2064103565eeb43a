"""Steps the engine and hands each request's text to whoever asked for it. Single-threaded."""

from collections.abc import Callable

from tokenizers import Tokenizer

from sv_backend.engine import Engine
from sv_backend.errors import SVError
from sv_backend.request import Request, Update
from sv_backend.serving.output import Output
from sv_backend.serving.text import Decoder, StopFilter

Sink = Callable[[Output], None]


class _Transcript:
    def __init__(self, tokenizer: Tokenizer, request: Request, sink: Sink, index: int) -> None:
        self.sink = sink
        self.index = index
        self._decoder = Decoder(tokenizer, request.prompt)
        self._filter = StopFilter(request.params.stop)
        self._count = 0

    def read(self, update: Update) -> Output:
        request, text = update.request, ""
        for number, token in enumerate(update.tokens, 1):
            self._count += 1
            armed = self._count > request.params.min_tokens
            if token not in request.stop_ids:
                text += self._filter.push(self._decoder.push(token), armed)
            if update.finish_reason and number == len(update.tokens) and not self._filter.stopped:
                text += self._filter.push(self._decoder.flush(), armed) + self._filter.held
            if self._filter.stopped:
                update.stop_after(number)
                break
        counts = update.drafted, update.verified, update.accepted
        ending = update.finish_reason
        return Output(
            text, update.tokens, update.logprobs, ending, *counts, self.index, update.error
        )


class Dispatcher:
    def __init__(self, engine: Engine, tokenizer: Tokenizer) -> None:
        self.engine = engine
        self._tokenizer = tokenizer
        self._open: dict[Request, _Transcript] = {}

    def add(self, request: Request, sink: Sink, index: int = 0) -> None:
        """`sink` gets every delta: exactly one is final, unless the request is cancelled."""
        self._open[request] = _Transcript(self._tokenizer, request, sink, index)
        self.engine.add(request)

    def cancel(self, request: Request) -> None:
        self.engine.abort(request)
        self._open.pop(request, None)

    def fail_all(self, error: SVError) -> None:
        for request, transcript in list(self._open.items()):
            self.cancel(request)
            transcript.sink(Output(index=transcript.index, error=error))

    def step(self) -> list[Update]:
        updates = self.engine.step()
        for update in updates:
            transcript = self._open[update.request]
            delta = transcript.read(update)
            if delta.final:
                self.cancel(update.request)
            transcript.sink(delta)
        return updates
