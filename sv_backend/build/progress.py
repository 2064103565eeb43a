"""Reports the stages of a build."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

log = logging.getLogger(__name__)


@contextmanager
def stage(title: str) -> Iterator[None]:
    """A line at each end, and on a terminal a running clock in between."""
    log.info("  %s", title)
    began, console = time.monotonic(), Console(stderr=True)
    columns = SpinnerColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        bar.add_task(title, total=None)
        yield
    log.info("    done in %.0f s", time.monotonic() - began)
