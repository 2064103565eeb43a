"""Makes text from users and models safe to show on a terminal."""

import logging
import re
import sys
import threading
import traceback
import warnings

# C0 but for tab and newline; DEL; C1; and lone surrogates, which stand for undecodable bytes and
# may be written out as those bytes.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_STYLE = re.compile("\x1b\\[[0-9;]*m")


def printable(text: str) -> str:
    r"""Control codes are spelled out, as in `\x1b`. It works per character, so on chunks too."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def guard_diagnostics() -> None:
    """Make every log message, warning and traceback of this process printable.

    Libraries quote names from users' files too. Only for a program that owns its process.
    """
    logging.setLogRecordFactory(_PrintableRecord)
    format_warning = warnings.formatwarning
    warnings.formatwarning = lambda *args, **named: printable(format_warning(*args, **named))
    sys.excepthook = lambda kind, error, stack: _print_traceback(error)
    threading.excepthook = lambda failure: _print_traceback(failure.exc_value)


class _PrintableRecord(logging.LogRecord):
    def getMessage(self) -> str:
        # Colours are dropped, not spelled out: transformers styles some of its own messages.
        return printable(_STYLE.sub("", super().getMessage()))


def _print_traceback(error: BaseException | None) -> None:
    if not isinstance(error, SystemExit):  # which ends a thread quietly
        sys.stderr.write(printable("".join(traceback.format_exception(error))))
