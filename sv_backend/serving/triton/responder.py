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
from sv_backend.request import Request
from sv_backend.serving.output import Output
from sv_backend.serving.triton.call import Arrays, Call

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
    call: Call
    channel: Channel
    finished: int = 0
    unsent: dict[int, list[Output]] = field(default_factory=lambda: defaultdict(list))


class Responder:
    def __init__(self, cancel: Callable[[list[Request]], None]) -> None:
        self._cancel = cancel
        self._inbox: SimpleQueue[tuple[Reply, Output | None] | None] = SimpleQueue()
        self._open: set[Reply] = set()
        self._closing: dict[Channel, float] = {}  # to when its final flag is due
        self._next_poll = 0.0
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def open(self, call: Call, channel: Channel) -> Callable[[Output], None]:
        """The sink for this call's deltas."""
        reply = Reply(call, channel)
        self._inbox.put((reply, None))
        return lambda delta: self._inbox.put((reply, delta))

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

            # Deltas that piled up go out as one response.
            touched: dict[Reply, None] = {}
            for reply, delta in filter(None, items):
                if delta is None:
                    self._open.add(reply)
                elif reply in self._open:
                    reply.unsent[delta.index].append(delta)
                    touched[reply] = None
            for reply in touched:
                self._guarded(self._flush, reply)
            self._poll()
            self._send_final_flags()

    def _guarded(self, action: Callable[[Reply], None], reply: Reply) -> None:
        try:
            action(reply)
        except Exception:  # one broken channel must not end the others
            log.exception("Could not answer a request")
            self._end(reply, _FINAL_DELAY_AFTER_CANCEL)

    def _flush(self, reply: Reply) -> None:
        for index, deltas in list(reply.unsent.items()):
            last = deltas[-1]
            if last.error:
                reply.channel.fail(last.error)
                return self._end(reply, _FINAL_DELAY)
            if last.final or reply.call.stream:
                reply.channel.send(reply.call.outputs(Output.join(reply.unsent.pop(index))))
                reply.finished += last.final
        if reply.finished == len(reply.call.requests):
            self._end(reply, _FINAL_DELAY)

    def _poll(self) -> None:
        if (began := time.monotonic()) >= self._next_poll:
            for reply in list(self._open):
                self._guarded(self._check, reply)
            self._next_poll = began + max(_POLL_SECONDS, (time.monotonic() - began) / _POLL_SHARE)

    def _check(self, reply: Reply) -> None:
        if reply.channel.is_cancelled():
            self._end(reply, _FINAL_DELAY_AFTER_CANCEL)

    def _end(self, reply: Reply, delay: float) -> None:
        self._open.remove(reply)
        if reply.finished < len(reply.call.requests):
            self._cancel(reply.call.requests)
        self._closing[reply.channel] = time.monotonic() + delay

    def _send_final_flags(self) -> None:
        now = time.monotonic()
        for channel in [channel for channel, due in self._closing.items() if due <= now]:
            del self._closing[channel]
            try:
                channel.finish()
            except Exception:
                log.exception("Could not end a request")
