import sys
import unicodedata

from sv_backend.terminal import printable


def test_control_codes_are_spelled_out():
    assert printable("\x1b]0;hi\x07\x9b2J\r\x7f\udc9b") == r"\x1b]0;hi\x07\x9b2J\r\x7f\udc9b"


def test_only_control_codes_and_surrogates_change():
    everything = "".join(map(chr, range(sys.maxunicode + 1)))
    unsafe = {c for c in everything if unicodedata.category(c) in ("Cc", "Cs")} - {"\t", "\n"}
    assert set(everything) - set(printable(everything)) == unsafe
