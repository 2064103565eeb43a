"""What a client is told when its request meets an exception."""

import logging

from sv_backend.errors import SVError
from sv_backend.system.logs import describe

log = logging.getLogger(__name__)


def for_client(error: BaseException, action: str) -> SVError:
    """Our own errors pass. Any other is logged and replaced: its text might hold paths."""
    if isinstance(error, SVError):
        return error
    log.error("A request could not be %s: %s", action, describe(error))
    return SVError(f"The request could not be {action}; see the server's log.")
