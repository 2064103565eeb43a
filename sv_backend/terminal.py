"""Makes text from users and models safe to show on a terminal."""

import re

# C0 but for tab and newline; DEL; C1; and lone surrogates, which stand for undecodable bytes and
# may be written out as those bytes.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    r"""Control codes are spelled out, as in `\x1b`. It works per character, so on chunks too."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
