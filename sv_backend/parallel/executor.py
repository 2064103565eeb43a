"""On rank 0: starts the other ranks' workers, sends them commands, and ends all if one is lost."""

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
from sv_backend.parallel.group import HEARTBEAT_TIMEOUT, Group, LostRankError
from sv_backend.parallel.rank_info import RankInfo, under_torchrun
from sv_backend.parallel.worker import Worker
from sv_backend.parallel.worker_loop import ARRIVED, CLOSED, FAULT, PEER_LOST, torchrun_store

_REAP_SECONDS = 2  # a process closes its sockets before it has an exit status


class Executor:
    def __init__(self, rank_info: RankInfo) -> None:
        self.world_size = rank_info.world_size
        self.processes: list[subprocess.Popen[Any]] = []  # none under torchrun
        self.ended: Future[str] = Future()  # why the ranks are gone
        self._lock = threading.RLock()
        self._threads = torch.get_num_threads()
        self._group: Group | None = None
        self._store = torchrun_store() if under_torchrun() else self._spawn()
        try:
            self._wait_for_workers()
            self._group = Group(self._store, rank_info)
            self.worker = Worker(self._group)
            self._group.start_heartbeat(self._on_lost_rank)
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
            kept = os.dup(file.fileno())  # never closed: FileStore's destructor writes to it
        path = f"/proc/self/fd/{kept}"
        environment = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        launch = partial(subprocess.Popen, stdin=subprocess.PIPE, env=environment, pass_fds=[kept])
        command = sys.executable, "-Pm", "sv_backend.parallel", path, str(self.world_size)
        self.processes += (launch([*command, str(rank)]) for rank in range(1, self.world_size))
        return dist.FileStore(path)

    def _wait_for_workers(self) -> None:
        """Polls the processes: gloo's rendezvous would hang on one that dies while importing."""
        while self.processes and self._store.add(ARRIVED, 0) < len(self.processes):
            if any(process.poll() is not None for process in self.processes):
                raise OSError(self._cause())
            time.sleep(0.05)

    def run(self, command: str, *arguments: Any) -> list[Any]:
        """Have every rank run a `@command` of `Worker`, and return their results."""
        return self.run_each(command, [arguments] * self.world_size)

    def run_each(self, command: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        """With each rank's own arguments. Those of rank 0, and its result, are not serialised."""
        self.check()
        group = self.worker.group
        try:
            group.scatter_object([None, *((command, theirs) for theirs in arguments[1:])])
            result = self.worker.execute(command, arguments[0])
            return [result, *group.gather_object(None)[1:]]
        except LostRankError:
            self._on_lost_rank()
            raise self._error() from None
        except BaseException as error:  # Ctrl-C included: the others are left mid-command
            self._end(f"Rank 0 was cut short by {type(error).__name__}")
            raise

    def check(self) -> None:
        if self.ended.done():
            raise self._error()

    def _error(self) -> EngineStoppedError:
        return EngineStoppedError(
            f"{self.ended.result()}, so all {self.world_size} ranks have stopped; start them again."
        )

    def close(self) -> None:
        if not self.ended.done():
            with suppress(RuntimeError):
                self._store.set(CLOSED, "")
            self._end("The models were closed")
        if self._group:
            self._group.join()
        torch.set_num_threads(self._threads)

    def _on_lost_rank(self) -> None:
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
                if status not in (None, PEER_LOST):
                    return f"Rank {rank} exited with status {status}"
            if not statuses or time.monotonic() > deadline:
                return f"A rank died or was silent for {HEARTBEAT_TIMEOUT.seconds} s"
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
