import subprocess
import sys
import unicodedata

from sv_backend.system.terminal import printable


def test_control_codes_are_spelled_out():
    assert printable("\x1b]0;hi\x07\x9b2J\r\x7f\udc9b") == r"\x1b]0;hi\x07\x9b2J\r\x7f\udc9b"


def test_only_control_codes_and_surrogates_change():
    everything = "".join(map(chr, range(sys.maxunicode + 1)))
    unsafe = {c for c in everything if unicodedata.category(c) in ("Cc", "Cs")} - {"\t", "\n"}
    assert set(everything) - set(printable(everything)) == unsafe


NOISY_COMMAND = """
import logging, sys, threading, warnings
from sv_backend.cli.main import app, main

@app.command()
def noisy(name: str):
    logging.getLogger("sv_backend.startup.loading").info("Loading %s", name)
    logging.getLogger("library").warning("\\x1b[1mUnused:\\x1b[0m %s", name)
    warnings.warn(name)
    thread = threading.Thread(target=exec, args=["raise OSError(name)", {"name": name}])
    thread.start()
    thread.join()
    raise OSError(name)

main()
"""


def test_no_diagnostic_of_a_command_carries_a_code():
    name, shown = "\x1b]0;title\x07", r"\x1b]0;title\x07"
    for arguments, count in [(["noisy", name], 5), (["bench", f"--from={name}"], 1)]:
        command = [sys.executable, "-c", NOISY_COMMAND, *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 1 and "\x1b" not in result.stderr
        assert result.stderr.count(shown) == count == result.stderr.count(r"\x1b")
