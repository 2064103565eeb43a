"""The output folder, which holds a complete set of engines at every moment.

Each model lives in a folder named after everything that it was built from. A new one appears by
a rename, the manifest is replaced last, and only then is anything old removed.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sv_backend.errors import SetupError
from sv_backend.formats.manifest import FILE_NAME, BuiltModel, File, Manifest

_RECORD = "built.json"  # lets a model be reused when the build that made it never finished
_OURS = re.compile(r"(target|draft|companion)-[0-9a-f]{16}(\.partial)?")


def folder_name(role: str, digest: str) -> str:
    return f"{role}-{digest[:16]}"


class Store:
    def __init__(self, root: Path) -> None:
        self._root = root

    def reuse(self, model: BuiltModel) -> BuiltModel | None:
        """The same model from an earlier build, if its files are intact."""
        with suppress(OSError, ValueError):
            record = (self._root / model.folder / _RECORD).read_bytes()
            built = model.model_copy(update={"files": BuiltModel.model_validate_json(record).files})
            return None if built.damage(self._root) else built
        return None

    @contextmanager
    def staging(self, model: BuiltModel) -> Iterator[tuple[Path, Path]]:
        """A folder to fill and `add`, and one for scratch. Neither outlives the block."""
        partial = self._root / f"{model.folder}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        folders = partial / "model", partial / "scratch"
        try:
            for folder in folders:
                folder.mkdir(parents=True)
            yield folders
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def add(self, model: BuiltModel, folder: Path) -> BuiltModel:
        built = model.model_copy(update={"files": _seal(folder)})
        (folder / _RECORD).write_text(built.model_dump_json(), encoding="utf-8")
        shutil.rmtree(self._root / model.folder, ignore_errors=True)  # there only if damaged
        folder.rename(self._root / model.folder)
        return built

    def attach(self, built: BuiltModel, name: str, write: Callable[[Path], None]) -> BuiltModel:
        """Add or replace the files of a subfolder. The model may be in service: `commit` next."""
        destination = self._root / built.folder
        with self.staging(built) as (folder, _):
            write(folder / name)
            files = _seal(folder)
            built = built.model_copy(update={"files": built.files | files})
            (folder / _RECORD).write_text(built.model_dump_json(), encoding="utf-8")
            for file in (*files, _RECORD):
                (destination / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / file).replace(destination / file)
        return built

    def commit(self, manifest: Manifest) -> None:
        partial = self._root / f"{FILE_NAME}.partial"
        partial.write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
        _flush(partial)
        partial.replace(self._root / FILE_NAME)
        kept = {model.folder for model in manifest.models.values()}
        for path in self._root.iterdir():
            if _OURS.fullmatch(path.name) and path.name not in kept:
                shutil.rmtree(path)


@contextmanager
def open_store(root: Path) -> Iterator[Store]:
    try:
        root.mkdir(parents=True, exist_ok=True)
        names = [path.name for path in root.iterdir()]
        if FILE_NAME in names and not any(map(_OURS.fullmatch, names)):
            try:
                Manifest.read(root)
            except SetupError:
                raise SetupError(
                    f"{root} holds another program's {FILE_NAME}; choose another --output."
                ) from None
        descriptor = os.open(root, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield Store(root)
        finally:
            os.close(descriptor)
    except BlockingIOError:
        raise SetupError(f"Another build is writing to {root}; wait for it to end.") from None
    except OSError as error:
        raise SetupError(
            f"Cannot write to {root} ({error.strerror}); make room, or choose another --output."
        ) from None


def _seal(folder: Path) -> dict[str, File]:
    """Flush the folder's files, and take their checksums."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in paths:
        # Some libraries write for the owner alone, and a server often runs as another user.
        path.chmod(folder.stat().st_mode & 0o666)
        _flush(path)
    return {path.relative_to(folder).as_posix(): File.of(path) for path in paths}


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
