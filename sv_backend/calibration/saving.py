"""Checks output paths, and saves a checkpoint atomically. Missing folders are created."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sv_backend.errors import SetupError
from sv_backend.system.files import SCRATCH_PREFIX, cannot_write, require_writable

_CONFIG = "config.json"  # without it, a folder is not a checkpoint


def check_file(path: Path) -> None:
    """Like `check_folder`, this refuses a bad path before the slow work."""
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    require_writable(path)


def check_folder(path: Path) -> None:
    with _writing(path):
        if path.exists() and not (path.is_dir() and _is_empty(path)):
            raise SetupError(f"{path} already exists; remove it, or choose another --output.")
        _scratch(Path(os.path.realpath(path))).cleanup()


def save_model(path: Path, model: Any, tokenizer: Any) -> None:
    check_folder(path)  # again: the training may have taken hours
    final = Path(os.path.realpath(path))
    with _writing(path), _scratch(final) as scratch:
        partial = Path(scratch, "partial")
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        for file in partial.glob("*.safetensors"):  # safetensors writes mode 0600
            file.chmod(partial.stat().st_mode & 0o666)
        for file in filter(Path.is_file, partial.rglob("*")):
            with file.open("rb") as written:
                os.fsync(written.fileno())
        if not final.exists():
            partial.rename(final)
            return
        # An existing folder may be a mount point or the working directory, which a rename cannot
        # replace. So move the files in, with the config last.
        for file in sorted(partial.iterdir(), key=lambda file: file.name == _CONFIG):
            file.rename(final / file.name)


def _is_empty(folder: Path) -> bool:
    """Ignores the scratch folders that a killed run leaves."""
    return all(entry.name.startswith(SCRATCH_PREFIX) for entry in folder.iterdir())


def _scratch(final: Path) -> TemporaryDirectory[str]:
    """On the same file system, so that a rename moves what it holds."""
    final.parent.mkdir(parents=True, exist_ok=True)
    return TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=final if final.exists() else final.parent)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # tokenizers reports a full disk as a bare Exception
        raise cannot_write(path, error) from None
