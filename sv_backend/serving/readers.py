"""Threads that tokenise, template and compile, so that a heavy request holds up no other.

A row cannot be interrupted, so work is sorted into lanes by how long one of its rows may take, and
waits only behind its own kind. Within a lane, work takes turns between rows.
"""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

# The longest row of each lane but the last. A tokenizer reads roughly a megabyte a second.
_SHORT_BYTES, _MEDIUM_BYTES = 2**15, 2**19
_TURN_SECONDS = 0.05


@dataclass(eq=False)
class _Task:
    steps: Iterator[None]
    arrived: float
    served: float = 0.0  # seconds


class _Lane:
    """One thread takes the oldest task, so that none starves. The other takes the least served,
    and of those the newest, so that a task never waits for the whole of a backlog."""

    def __init__(self) -> None:
        self._waiting: list[_Task] = []
        self._changed = threading.Condition()
        self._closed = False
        for order in (lambda task: task.arrived, lambda task: (task.served, -task.arrived)):
            threading.Thread(target=self._work, args=[order], daemon=True).start()

    def put(self, task: _Task) -> None:
        with self._changed:
            self._waiting.append(task)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _work(self, order: Callable[[_Task], tuple[float, float]]) -> None:
        while self._serve_next(order):
            pass

    def _serve_next(self, order: Callable[[_Task], tuple[float, float]]) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if self._closed:
                return False
            self._waiting.remove(task := min(self._waiting, key=order))
        began = time.monotonic()
        for _ in task.steps:
            if (spent := time.monotonic() - began) > _TURN_SECONDS:
                task.served += spent
                self.put(task)
                break
        return True


class Readers:
    def __init__(self) -> None:
        self._lanes = self._short, self._medium, self._long = _Lane(), _Lane(), _Lane()

    def run(self, steps: Iterator[None], row_bytes: int, guided: bool) -> None:
        """Exhaust `steps`, which pauses between rows and must not raise.

        `row_bytes` is the size of the longest row. A guide's size says nothing of its cost.
        """
        if row_bytes > _MEDIUM_BYTES:
            lane = self._long
        else:
            lane = self._medium if guided or row_bytes > _SHORT_BYTES else self._short
        lane.put(_Task(steps, time.monotonic()))

    def close(self) -> None:
        """Waiting work is dropped; each thread ends after its present row."""
        for lane in self._lanes:
            lane.close()
