"""Rank 0's hold on the others: it starts them, commands them, and ends them all if one is lost."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from sv_backend.errors import EngineStoppedError, SetupError, first_line
from sv_backend.parallel.group import SILENCE, Group, LostRankError
from sv_backend.parallel.rank_info import Place, under_torchrun
from sv_backend.parallel.worker import Rank
from sv_backend.parallel.worker_loop import ARRIVED, BYSTANDER, CLOSED, FAULT, torchrun_store

_REAP_SECONDS = 2  # a process closes its sockets before it has an exit status


class Ranks:
    def __init__(self, place: Place) -> None:
        self.size = place.size
        self.processes: list[subprocess.Popen[Any]] = []  # none under torchrun
        self.ended: Future[str] = Future()  # why the ranks are gone
        self._lock = threading.RLock()
        self._threads = torch.get_num_threads()
        self._group: Group | None = None
        self._store = torchrun_store() if under_torchrun() else self._spawn()
        try:
            self._await_arrivals()
            self._group = Group(self._store, place)
            self.own = Rank(self._group)
            self._group.watch(self._lose)
            self._group.authenticate()
        except BaseException as error:
            self._end("The ranks could not meet")
            if isinstance(error, RuntimeError | OSError | LostRankError):
                raise SetupError(
                    f"The ranks could not meet ({first_line(error)}); see their logs, and check "
                    "GLOO_SOCKET_IFNAME if it is set."
                ) from None
            raise

    def _spawn(self) -> dist.Store:
        """PyTorch's `spawn` would run the caller's script again, and torchrun's store listens on
        every address. This store is a file with no name, which the ranks inherit."""
        with tempfile.TemporaryFile() as file:
            kept = os.dup(file.fileno())  # for good: the store writes to it even as it is destroyed
        path = f"/proc/self/fd/{kept}"
        environment = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        launch = partial(subprocess.Popen, stdin=subprocess.PIPE, env=environment, pass_fds=[kept])
        command = sys.executable, "-Pm", "sv_backend.parallel", path, str(self.size)
        self.processes += (launch([*command, str(rank)]) for rank in range(1, self.size))
        return dist.FileStore(path)

    def _await_arrivals(self) -> None:
        """Gloo would wait in vain for a rank that dies while importing."""
        while self.processes and self._store.add(ARRIVED, 0) < len(self.processes):
            if any(process.poll() is not None for process in self.processes):
                raise OSError(self._cause())
            time.sleep(0.05)

    def run(self, command: str, *arguments: Any) -> list[Any]:
        """Have every rank run a `@command` of `Rank`, and return their results."""
        return self.run_each(command, [arguments] * self.size)

    def run_each(self, command: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        """Rank 0's own arguments and result are never copied."""
        self.check()
        group = self.own.group
        try:
            group.deal([None, *((command, theirs) for theirs in arguments[1:])])
            result = self.own.execute(command, arguments[0])
            return [result, *group.collect(None)[1:]]
        except LostRankError:
            self._lose()
            raise self._error() from None
        except BaseException as error:  # Ctrl-C included: the others are left mid-command
            self._end(f"Rank 0 was cut short by {type(error).__name__}")
            raise

    def check(self) -> None:
        if self.ended.done():
            raise self._error()

    def _error(self) -> EngineStoppedError:
        return EngineStoppedError(
            f"{self.ended.result()}, so all {self.size} ranks have stopped; start them again."
        )

    def close(self) -> None:
        if not self.ended.done():
            with suppress(RuntimeError):
                self._store.set(CLOSED, "")
            self._end("The models were closed")
        if self._group:
            self._group.join()
        torch.set_num_threads(self._threads)

    def _lose(self) -> None:
        with self._lock:
            if not self.ended.done():
                self._end(self._cause())

    def _cause(self) -> str:
        deadline = time.monotonic() + _REAP_SECONDS
        while True:
            statuses = [process.poll() for process in self.processes]
            with suppress(RuntimeError):
                if self._store.check([FAULT]):
                    return self._store.get(FAULT).decode()
            for rank, status in enumerate(statuses, 1):
                if status is not None and status < 0:
                    return f"Rank {rank} died ({signal.strsignal(-status)})"
                if status not in (None, BYSTANDER):
                    return f"Rank {rank} exited with status {status}"
            if not statuses or time.monotonic() > deadline:
                return f"A rank died or was silent for {SILENCE.seconds} s"
            time.sleep(0.05)

    def _end(self, cause: str) -> None:
        with self._lock:
            if self.ended.done():
                return
            for process in self.processes:
                with process:  # closes its pipe, and waits
                    process.kill()
            if self._group:
                self._group.end()
            self.ended.set_result(cause)
