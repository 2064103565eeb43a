"""Patterns for the string formats that Pydantic emits, matching only values that it accepts.

llguidance knows some of these formats, but allows second 60, year 0, 29 February in any year,
port 99999 and the like.
"""

_HEX = "[0-9a-fA-F]"


def _either(*patterns: object) -> str:
    return f"(?:{'|'.join(map(str, patterns))})"


def _uuid(version: object) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(symbols: str) -> str:
    """Padded, and with the bits that pad the last symbol clear."""
    symbol = f"[A-Za-z0-9{symbols}]"
    return f"(?:{symbol}{{4}})*(?:{symbol}[AQgw]==|{symbol}{{2}}[AEIMQUYcgkosw048]=)?"


_YEAR = _either("[1-9][0-9]{3}", "0[1-9][0-9]{2}", "00[1-9][0-9]", "000[1-9]")
_MULTIPLE_OF_4 = _either("0[48]", "[2468][048]", "[13579][26]")
_DAY = _either(
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])",
    "(?:0[13-9]|1[0-2])-(?:29|30)",
    "(?:0[13578]|1[02])-31",
)
_DATE = _either(f"{_YEAR}-{_DAY}", f"(?:[0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29")
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:[zZ]|[+-]{_MINUTE})"
# Few enough digits that the sum fits a `timedelta`, and its time part 32 bits of seconds.
_SECONDS = "[0-9]{1,9}S"
_MINUTES = f"[0-9]{{1,7}}M(?:{_SECONDS})?"
_CLOCK = "T" + _either(f"[0-9]{{1,5}}H(?:{_MINUTES})?", _MINUTES, _SECONDS)
_DAYS = "[0-9]{1,8}D"
_MONTHS = f"[0-9]{{1,6}}M(?:{_DAYS})?"
_CALENDAR = _either(f"[0-9]{{1,6}}Y(?:{_MONTHS})?", _MONTHS, _DAYS)
_DURATION = "P" + _either(f"{_CALENDAR}(?:{_CLOCK})?", _CLOCK, "[0-9]{1,8}W")

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(least: int, most: int) -> str:
    run = f"{_GROUP}(?::{_GROUP}){{{max(least - 1, 0)},{most - 1}}}" if most else ""
    return run if least or not most else f"(?:{run})?"


def _ipv4_network(prefix: int) -> str:
    """A network address: the bits after the prefix are zero."""
    octets = []
    for bits in (min(max(prefix - start, 0), 8) for start in range(0, 32, 8)):
        octets.append(_OCTET if bits == 8 else _either(*range(0, 256, 256 >> bits)))
    return r"\.".join(octets) + f"/{prefix}"


_IPV6 = _either(_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8)))
_IPV4_INTERFACE = f"{_IPV4}/(?:3[0-2]|[12]?[0-9])"
_IPV6_INTERFACE = f"{_IPV6}/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_IPV4_NETWORK = _either(*map(_ipv4_network, range(33)))
# The prefix covers every group that is written.
_IPV6_NETWORK = _either(
    *(f"{_groups(0, n)}::/{_either(*range(16 * n, 16 * n + 16))}" for n in range(8)), f"{_IPV6}/128"
)

_LABEL_END = "(?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_LABEL = f"[A-Za-z0-9]{_LABEL_END}"
_HOST = _either(rf"(?:{_LABEL}\.)*[A-Za-z]{_LABEL_END}", _IPV4, rf"\[{_IPV6}\]")
_PORT = _either(
    "[1-9][0-9]{0,3}",
    "[1-5][0-9]{4}",
    "6[0-4][0-9]{3}",
    "65[0-4][0-9]{2}",
    "655[0-2][0-9]",
    "6553[0-5]",
)
_PLAIN = r"A-Za-z0-9\-._~!$&'()*+;="
_ESCAPE = f"%{_HEX}{{2}}"
_SCHEME = r"[A-Za-z][A-Za-z0-9+\-.]*"
_SERVER = f"(?:(?:[{_PLAIN}:]|{_ESCAPE})+@)?{_HOST}(?::{_PORT})?"
_PATH = f"(?:[{_PLAIN},:@/]|{_ESCAPE})*"
_QUERY = f"(?:[{_PLAIN},:@/?]|{_ESCAPE})*"
_SUFFIX = rf"(?:\?{_QUERY})?(?:#{_QUERY})?"
_URI = _either(
    f"{_SCHEME}://{_SERVER}(?:/{_PATH})?", f"file:///{_PATH}", f"{_SCHEME}:[A-Za-z0-9+]{_PATH}"
)
_ATOM = r"[A-Za-z0-9!#$%&'*+\-/=?^_`{|}~]+"
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@(?:{_LABEL}\.)+[A-Za-z]{{2,63}}"

# Regular expressions are not a regular language: these have one level of groups.
_CHARACTER = _either(r"[^\\^$|?*+()\[\]{}]", r"\\[dDwWsSnt\\^$.|?*+()\[\]{}/-]")
_CLASS = r"\[\^?(?:a-[fz]|A-[FZ]|[01]-9|\\[dws.-]|[A-Za-z0-9_ .,:;@%+/])+-?\]"
_REPEAT = r"(?:(?:[?*+]|\{[0-9]{1,3},?\}|\{[0-9],[1-9][0-9]\}|\{[01],[1-9]\})\??)?"
_FLAT = f"(?:(?:{_CHARACTER}|{_CLASS}){_REPEAT}|[|^$])*"

# None: any string will do.
FORMATS: dict[str, str | None] = {
    **dict.fromkeys(["binary", "password", "path", "file-path", "directory-path"]),
    "base64": _base64("+/"),
    "base64url": _base64(r"\-_"),
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": _DURATION,
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": _either(_IPV4, _IPV6),
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": _either(_IPV4_INTERFACE, _IPV6_INTERFACE),
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": _either(_IPV4_NETWORK, _IPV6_NETWORK),
    "uri": _URI + _SUFFIX,
    "multi-host-uri": f"{_SCHEME}://{_SERVER}(?:,{_SERVER})*(?:/{_PATH})?{_SUFFIX}",
    "email": _EMAIL,
    "name-email": _either(_EMAIL, f"[A-Za-z]+(?: [A-Za-z]+)* <{_EMAIL}>"),
    "regex": rf"{_FLAT}(?:\((?:\?:)?{_FLAT}\){_REPEAT}{_FLAT})*",
}
