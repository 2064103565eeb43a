"""Writes files so that a full disk or a kill leaves the old contents whole."""

import errno
import os
import secrets
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from sv_backend.errors import SetupError, first_line

SCRATCH_PREFIX = ".sv-"  # of temporary files and folders, before their rename

# The file may be writable and yet not replaceable: its folder is read-only, or it is a mount point.
_UNREPLACEABLE = errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY
_MAX_LINKS = 40  # Linux's limit


def write_atomically(path: Path, data: str | bytes) -> None:
    """After a full disk or a kill, `path` holds all of its old contents or all of `data`.

    Text is written as UTF-8. A symbolic link is followed, and the file keeps its mode and, where
    we may set it, its owner. A stream is simply written to. Any failure is a `SetupError`.
    """
    contents = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    try:
        if is_stream(path):
            _write_stream(path, contents)
        elif path.exists():
            _overwrite(path, contents)
        else:
            _replace(path, contents, None)
    except OSError as error:
        raise cannot_write(path, error) from None


def require_writable(path: Path) -> None:
    """For a command to refuse a bad path before its slow work, and not after."""
    try:
        if path.is_dir():
            raise SetupError(f"Cannot write {path}, which is not a regular file; name a file.")
        if not is_stream(path):
            if path.exists():
                os.close(os.open(path, os.O_WRONLY))
            else:
                tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
    except OSError as error:
        raise cannot_write(path, error) from None


def cannot_write(path: Path, error: Exception) -> SetupError:
    cause = getattr(error, "strerror", None) or first_line(error)
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    remedy = "free some space, or choose another path" if full else "choose another path"
    return SetupError(f"Cannot write {path} ({cause}); {remedy}.")


def is_stream(path: Path) -> bool:
    """A pipe, a device or an open descriptor: each write adds to the earlier ones."""
    with suppress(FileNotFoundError):
        mode = path.stat().st_mode
        return _linked_descriptor(path) is not None or not (
            stat.S_ISREG(mode) or stat.S_ISDIR(mode)
        )
    return False


def _linked_descriptor(path: Path) -> int | None:
    """The descriptor of ours that a name such as /dev/stdout or /dev/fd/3 links to."""
    for _ in range(_MAX_LINKS):
        if not path.is_symlink():
            break
        if os.path.realpath(path.parent) == os.path.realpath("/proc/self/fd"):
            return int(path.name)
        path = path.parent / path.readlink()
    return None


def _write_stream(path: Path, contents: bytes) -> None:
    """A descriptor is duplicated, since reopening its path would lose a shell's `>>` offset."""
    sys.stdout.flush()
    descriptor = _linked_descriptor(path)
    with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
        stream.write(contents)


def _overwrite(path: Path, contents: bytes) -> None:
    with open(os.open(path, os.O_WRONLY), "wb") as file:  # so a read-only file is refused
        try:
            _replace(path, contents, os.fstat(file.fileno()))
        except OSError as error:
            if error.errno not in _UNREPLACEABLE:
                raise
            # In place, with the room reserved first. Only a kill during the write can tear it.
            os.posix_fallocate(file.fileno(), 0, max(len(contents), 1))
            file.write(contents)
            file.truncate()


def _replace(path: Path, contents: bytes, old: os.stat_result | None) -> None:
    final = Path(os.path.realpath(path))
    temporary = final.with_name(SCRATCH_PREFIX + secrets.token_hex(8))
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666)
    try:
        with open(descriptor, "wb") as file:
            if old:
                for owner in (-1, old.st_uid):  # anyone may keep the group; only root, the user
                    with suppress(OSError):
                        os.fchown(descriptor, owner, old.st_gid)
                with suppress(OSError):  # some file systems have no modes
                    os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
            file.write(contents)
            file.flush()
            os.fsync(descriptor)
        temporary.replace(final)
    finally:
        with suppress(OSError):
            temporary.unlink()
