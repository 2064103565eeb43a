"""Tells the models that their server is about to be killed.

Triton gives a model no notice: it calls `finalize` only once every request has ended. So the models
inherit a pipe from the launcher, which closes its end when the time for draining is up.
"""

import os
import threading
from collections.abc import Callable

DRAIN_SECONDS = 30
PIPE_VARIABLE = "SV_SHUTDOWN_FD"


def on_shutdown(action: Callable[[], None]) -> None:
    """`action` runs on a thread of its own. It never runs unless `sv serve` started Triton."""

    def wait(pipe: int) -> None:
        os.read(pipe, 1)  # the launcher never writes
        action()

    if PIPE_VARIABLE in os.environ:
        threading.Thread(target=wait, args=[int(os.environ[PIPE_VARIABLE])], daemon=True).start()
