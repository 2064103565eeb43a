"""Keeps a benchmark's finished loads on disk while it runs, so that a kill loses only one."""

import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from sv_backend.bench.records import Report, write_report
from sv_backend.errors import SetupError, first_line
from sv_backend.system.files import is_stream

log = logging.getLogger(__name__)


class Recovery:
    """A new `output` grows load by load. One that exists is only ever replaced by a whole run, so
    until then the loads go to a partial file, beside the first of the outputs that allows it."""

    def __init__(self, output: Path | None, *other_outputs: Path | None) -> None:
        self.report: Report | None = None  # with the loads so far
        self._files = [path for path in (output, *other_outputs) if path and not is_stream(path)]
        self._path = output if output and not output.exists() else None
        self._partial: Path | None = None

    def save(self, report: Report) -> None:
        """A failure does not end the run: the disk may have room again by then."""
        first, self.report = self.report is None, report
        try:
            self._path = self._path or self._create_partial()
            write_report(self._path, report)
        except (SetupError, OSError) as error:
            log.warning("The finished loads could not be saved: %s.", first_line(error))
            return
        if first:
            log.info("Until the run ends, its finished loads are kept in %s", self._path)

    def discard(self) -> None:
        """Once every output is in place."""
        if self._partial:
            self._partial.unlink(missing_ok=True)

    def _create_partial(self) -> Path:
        """Under a new name, so that an earlier run's survives; private, since it quotes prompts."""
        for file in self._files:
            with suppress(OSError):
                return self._create(file.stem, file.parent)
        return self._create("sv-bench", None)

    def _create(self, stem: str, folder: Path | None) -> Path:
        descriptor, name = tempfile.mkstemp(".json", f"{stem}.partial-", folder)
        os.close(descriptor)
        self._partial = Path(name)
        return self._partial
