"""Finds a `tritonserver`: the one on PATH, or else the one in NVIDIA's PyTriton wheel."""

import os
import shutil
import sys
import sysconfig
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from sv_backend.errors import SetupError, install_extra


def find_server(scratch: Path) -> tuple[list[str], dict[str, str]]:
    """The start of the server's command line, and its environment. May write under `scratch`."""
    environment = dict(os.environ)
    # The backend's embedded Python finds a virtual environment through PATH.
    _prepend(environment, "PATH", Path(sys.executable).parent)
    if installed := shutil.which("tritonserver"):
        return [installed], environment

    spec = find_spec("pytriton")
    if spec is None or spec.origin is None:
        raise SetupError(
            "There is no tritonserver on PATH; run in a Triton container, or install this "
            f"package's `triton` extra: {install_extra('triton')}."
        )
    if not version("numpy").startswith("1."):
        raise SetupError("The bundled Triton crashes with NumPy 2; run: pip install 'numpy<2'.")

    package, python = Path(spec.origin).parent, sysconfig.get_python_version()
    root = package / "tritonserver"
    stub = root / "python_backend_stubs" / python / "triton_python_backend_stub"
    folders = Path(sys.base_prefix, "lib"), Path(sysconfig.get_config_var("LIBDIR"))
    library = f"libpython{python}.so.1.0"
    multiarch = folders[0] / (sysconfig.get_config_var("MULTIARCH") or "")
    home = next((folder for folder in (*folders, multiarch) if (folder / library).exists()), None)
    if home is None or not stub.exists():  # the server would neither start nor exit
        raise SetupError(
            f"The bundled Triton needs Python 3.11 or 3.12 with {library}; install your "
            f"system's libpython{python}, or use a Python built with --enable-shared."
        )
    _prepend(environment, "LD_LIBRARY_PATH", home, package.parent / "nvidia_pytriton.libs")

    backend = scratch / "backends" / "python"
    backend.mkdir(parents=True)
    for name in ("libtriton_python.so", "triton_python_backend_utils.py"):
        shutil.copy(root / "backends" / "python" / name, backend)
    shutil.copy(stub, backend)
    return [
        str(root / "bin" / "tritonserver"),
        f"--backend-directory={backend.parent}",
    ], environment


def _prepend(environment: dict[str, str], name: str, *folders: Path) -> None:
    environment[name] = os.pathsep.join(filter(None, [*map(str, folders), environment.get(name)]))
