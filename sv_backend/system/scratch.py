"""Gives libraries somewhere to write when the install and the home folder are read-only."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

from sv_backend.errors import SetupError


def require_temporary_folder() -> None:
    """PyTorch makes a folder there as transformers imports it, and fails if it cannot."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        raise SetupError(
            "No temporary folder is writable; mount one at /tmp, or set TMPDIR to one."
        ) from None


def provide_gpu_kernel_cache() -> None:
    """The Triton kernel compiler needs a writable cache, by default in the home folder.

    The cache holds code, so the fallback is a new private folder. Child processes inherit it.
    """
    default = Path(os.environ.get("TRITON_HOME", os.path.expanduser("~")), ".triton", "cache")
    if "TRITON_CACHE_DIR" in os.environ or _can_write(default):
        return
    require_temporary_folder()
    folder = os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(prefix="sv-kernels-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)


def _can_write(folder: Path) -> bool:
    """Whether the folder is writable or, if it is missing, can be created."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)
