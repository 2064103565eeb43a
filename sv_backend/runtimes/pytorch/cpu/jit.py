"""How kernels are compiled: without the GIL, and cached on disk wherever Numba can write."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from numba import njit

log = logging.getLogger(__name__)


def _can_cache() -> bool:
    """Numba tries NUMBA_CACHE_DIR, this folder and the user's cache, and raises if all fail.

    Its cache files are pickles, so a folder that others can write, such as /tmp, is no fallback.
    """
    try:
        njit(cache=True)(lambda: None)  # looks for a folder, and compiles nothing
    except RuntimeError:
        log.warning(
            "No folder for compiled kernels is writable, so each start compiles them; to keep "
            "them, set NUMBA_CACHE_DIR to a folder that only you can write."
        )
        return False
    return True


kernel = partial(njit, nogil=True, cache=_can_cache())


def compiled(
    function: Callable[..., None], signature: Any, **options: Any
) -> Callable[[], Callable[..., None]]:
    """A kernel with one signature. Left to itself, Numba compiles again for each order of strides.

    Gives the kernel when called: naming a signature to `njit` would compile it on import.
    """
    return cache(lambda: kernel(signature, **options)(function))
