"""Runs `compiler.py`: one process for each guide being compiled, so that none waits for another."""

import json
import os
import signal
import subprocess
import sys
import weakref
from collections import deque
from contextlib import suppress

from sv_backend.errors import UnavailableError

MAX_SECONDS = 3.0  # of CPU time, so the limit does not move with the load
_MAX_IDLE = 2

Process = subprocess.Popen[str]


class CompilerPool:
    """Processes start on demand, and end with this object or with its process."""

    def __init__(self) -> None:
        self._idle: deque[Process] = deque()
        weakref.finalize(self, _stop_all, self._idle)

    def translate(self, name: str, text: str, added: dict[str, int]) -> str:
        """As `compiler.translate`, and also raises `ValueError` for a guide past a limit."""
        try:
            process = self._take()
        except OSError as error:
            raise _unavailable(str(error)) from None
        assert process.stdin and process.stdout
        line = ""
        try:
            with suppress(BrokenPipeError):
                print(json.dumps([MAX_SECONDS, name, text, added]), file=process.stdin, flush=True)
                line = process.stdout.readline()
            if not line.endswith("\n"):
                raise _error_for_exit(process.wait())
        finally:
            if line.endswith("\n") and len(self._idle) < _MAX_IDLE:
                self._idle.append(process)
            else:
                _stop(process)
        if "error" in (answer := json.loads(line)):
            raise ValueError(answer["error"])
        return str(answer["grammar"])

    def _take(self) -> Process:
        with suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                _stop(process)
            return process
        return subprocess.Popen(
            [sys.executable, "-Pm", "sv_backend.serving.guides.compiler"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for the parent
        )


def _error_for_exit(status: int) -> Exception:
    if status == -signal.SIGPROF:
        return ValueError(f"it takes more than {MAX_SECONDS:g} s to compile")
    if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return ValueError("it is nested too deeply, or too large, to compile")
    return _unavailable(f"its process ended with status {status}")


def _unavailable(cause: str) -> UnavailableError:
    return UnavailableError(f"The compiler of guides failed ({cause}); retry.")


def _stop(process: Process) -> None:
    process.kill()
    with suppress(BrokenPipeError), process:  # closes its pipes, and waits for it
        pass


def _stop_all(processes: deque[Process]) -> None:
    while processes:
        _stop(processes.pop())
