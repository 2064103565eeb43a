"""`write_atomically`, on the kinds of path that users give."""

import errno
import os
import resource
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from sv_backend.errors import SetupError
from sv_backend.system.files import write_atomically


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "report").write_text("old")
    return path


@contextmanager
def room_for(size):
    """Writes fail midway, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(old):
    with pytest.raises(SetupError, match=r"Cannot write .*report \(File too large"), room_for(10):
        write_atomically(old, "x" * 100)
    assert old.read_text() == "old" and list(old.parent.iterdir()) == [old]


def test_a_kill_during_the_write_leaves_the_old_file(old):
    script = (
        "import resource, signal, sys, pathlib;"
        "from sv_backend.system.files import write_atomically;"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL);"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10));"
        "write_atomically(pathlib.Path(sys.argv[1]), 'x' * 100)"
    )
    assert subprocess.run([sys.executable, "-c", script, old]).returncode == -signal.SIGXFSZ
    assert old.read_text() == "old"


def test_links_and_modes_are_kept(old, tmp_path):
    old.chmod(0o640)
    new, plain = tmp_path / "new", tmp_path / "plain"
    for final in (old, new):
        (link := tmp_path / f"to-{final.name}").symlink_to(final.name)
        write_atomically(link, "é")
        assert link.is_symlink() and final.read_bytes() == "é".encode()
    plain.touch()
    assert stat.S_IMODE(old.stat().st_mode) == 0o640 and new.stat().st_mode == plain.stat().st_mode


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, b"data")
        assert reader.read() == b"data" and pipe.is_fifo()


def test_a_redirected_descriptor_keeps_what_came_before_and_after(old, tmp_path):
    with old.open("ab", buffering=0) as log:
        (stdout := tmp_path / "stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        write_atomically(stdout, " new")
        log.write(b" more")
    assert old.read_text() == "old new more"


def test_a_mounted_file_is_rewritten_in_place_if_there_is_room(old, monkeypatch):
    def busy(*_):
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    monkeypatch.setattr(Path, "replace", busy)
    write_atomically(old, "n")
    assert old.read_text() == "n" and list(old.parent.iterdir()) == [old]
    monkeypatch.setattr("sv_backend.system.files._replace", busy)
    with pytest.raises(SetupError), room_for(10):
        write_atomically(old, "x" * 100)
    assert old.read_text() == "n"


@pytest.mark.parametrize("name", [".", "missing/report", "report/inside", "loop"])
def test_a_bad_path_is_named(old, name):
    (old.parent / "loop").symlink_to("loop")
    with pytest.raises(SetupError, match="Cannot write"):
        write_atomically(old.parent / name, "new")
