"""Sends responses from one thread, so that a slow send never holds up a step."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Protocol

from sv_backend.errors import SVError
from sv_backend.serving.failures import for_client
from sv_backend.serving.loop import RequestGroup
from sv_backend.serving.output import Output
from sv_backend.serving.triton.call import Call
from sv_backend.serving.triton.inputs import Arrays
from sv_backend.system.logs import describe

log = logging.getLogger(__name__)

# Triton 2.51 can crash when a gRPC cancel meets a final flag that closely follows data.
_FINAL_DELAY = 0.01
_FINAL_DELAY_AFTER_CANCEL = 0.1
_POLL_SECONDS = 0.02
_POLL_SHARE = 0.05  # asking is a round trip per request; with many, ask less often


class Channel(Protocol):
    """The way back to one client."""

    def send(self, outputs: Arrays) -> None: ...
    def fail(self, error: SVError) -> None: ...
    def finish(self) -> None: ...
    def is_cancelled(self) -> bool: ...


@dataclass(eq=False)
class Reply:
    channel: Channel
    call: Call | None = None  # None if nothing is to be generated
    ticket: str | None = None
    finished: int = 0
    unsent: dict[int, list[Output]] = field(default_factory=lambda: defaultdict(list))


class Responder:
    """Every reply that is opened gets exactly one final flag, and one call of `count`."""

    def __init__(
        self, cancel: Callable[[RequestGroup], None], count: Callable[[str], None]
    ) -> None:
        self._cancel = cancel
        self._count = count  # takes the outcome: ok, cancelled, or an error's code
        self._inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._open: dict[Reply, None] = {}
        self._touched: dict[Reply, None] = {}
        self._closing: dict[Channel, float] = {}  # to when its final flag is due
        self._next_poll = 0.0
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def open(self, reply: Reply) -> Callable[[Output], None]:
        """The sink for this reply's deltas."""

        def receive(delta: Output) -> None:
            if reply in self._open:
                reply.unsent[delta.index].append(delta)
                self._touched[reply] = None

        self._inbox.put(lambda: self._open.setdefault(reply))
        return lambda delta: self._inbox.put(lambda: receive(delta))

    def cancel_ticket(self, ticket: str, asker: Channel) -> None:
        def cancel() -> None:
            for reply in [reply for reply in self._open if reply.ticket == ticket]:
                self._end(reply, "cancelled")
            self._closing[asker] = time.monotonic() + _FINAL_DELAY

        self._inbox.put(cancel)

    def close(self) -> None:
        """Returns once everything has been sent. The engine must have ended its requests."""
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        running = True
        while running or self._closing:
            due = [*self._closing.values(), *([self._next_poll] if self._open else [])]
            items = []
            with suppress(Empty):
                wait = max(min(due) - time.monotonic(), 0) if due else None
                items.append(self._inbox.get(timeout=wait))
            items += [self._inbox.get() for _ in range(self._inbox.qsize())]
            running = running and None not in items
            for item in filter(None, items):
                item()

            touched, self._touched = self._touched, {}
            for reply in touched:  # deltas that piled up go out as one response
                self._guarded(self._flush, reply)
            if (began := time.monotonic()) >= self._next_poll:
                for reply in list(self._open):
                    self._guarded(self._check, reply)
                spent = time.monotonic() - began
                self._next_poll = began + max(_POLL_SECONDS, min(spent / _POLL_SHARE, 1))
            self._send_final_flags()

    def _guarded(self, action: Callable[[Reply], None], reply: Reply) -> None:
        try:
            if reply in self._open:
                action(reply)
        except Exception as error:  # one broken reply must not end the others
            self._fail(reply, for_client(error, "answered"))

    def _flush(self, reply: Reply) -> None:
        call = reply.call
        for index, deltas in list(reply.unsent.items()):
            last = deltas[-1]
            if last.error:
                return self._fail(reply, last.error)
            if call and (last.final or call.stream):
                if reply.channel.is_cancelled():
                    return self._end(reply, "cancelled")
                reply.channel.send(call.outputs(Output.join(reply.unsent.pop(index))))
                reply.finished += last.final
        if call and reply.finished == call.sequences:
            self._end(reply, "ok")

    def _check(self, reply: Reply) -> None:
        if reply.channel.is_cancelled():
            self._end(reply, "cancelled")
        elif reply.call and time.monotonic() > reply.call.deadline:
            self._fail(reply, reply.call.timeout_error())

    def _fail(self, reply: Reply, error: SVError) -> None:
        try:
            reply.channel.fail(error)
        except Exception as broken:
            log.error("Could not report an error: %s", describe(broken))
        self._end(reply, error.code)

    def _end(self, reply: Reply, outcome: str) -> None:
        del self._open[reply]
        self._count(outcome)
        if reply.call and outcome != "ok":
            self._cancel(reply.call.job)
        delay = _FINAL_DELAY_AFTER_CANCEL if outcome == "cancelled" else _FINAL_DELAY
        self._closing[reply.channel] = time.monotonic() + delay

    def _send_final_flags(self) -> None:
        now = time.monotonic()
        for channel in [channel for channel, due in self._closing.items() if due <= now]:
            del self._closing[channel]
            try:
                channel.finish()
            except Exception:
                log.exception("Could not end a request")
