"""What a library prints, from Python or from compiled code."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_STDOUT, _STDERR = 1, 2


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Both standard streams go to `path` and to standard error; standard output is for reports.

    Another process copies them, so the last lines survive a crash of this one.
    """
    # With -i it outlives a Ctrl-C, which reaches the whole process group.
    tee = subprocess.Popen(["tee", "-i", "--", path], stdin=subprocess.PIPE, stdout=_STDERR)
    assert tee.stdin
    saved = {stream: os.dup(stream) for stream in (_STDOUT, _STDERR)}
    try:
        _redirect(dict.fromkeys(saved, tee.stdin.fileno()))
        yield
    finally:
        _redirect(saved)
        for descriptor in saved.values():
            os.close(descriptor)
        tee.stdin.close()
        with suppress(subprocess.TimeoutExpired):  # a child of the library may hold the pipe
            tee.wait(timeout=10)


def _redirect(destinations: dict[int, int]) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    for stream, descriptor in destinations.items():
        os.dup2(descriptor, stream)
