"""What a client is told when its request meets an exception."""

import logging

from sv_backend.errors import SVError
from sv_backend.system.logs import describe

log = logging.getLogger(__name__)


def client_error(error: BaseException, action: str) -> SVError:
    """An `SVError` passes. Any other is logged and replaced, since its text may hold paths."""
    if isinstance(error, SVError):
        return error
    log.error("A request could not be %s: %s", action, describe(error))
    return SVError(f"The request could not be {action}; see the server's log.")
