"""Splits JSON into records: values that follow each other, one list, or one object of columns."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sv_backend.errors import SetupError, first_line
from sv_backend.prompt_files.records import (
    KEYS,
    PLURAL_KEYS,
    Record,
    ambiguous_keys,
    fields_of,
    is_conversation,
    prompt_key,
)

_LISTS = (*PLURAL_KEYS, "data")  # keys under which a file may hold all its records
_START = re.compile(r"""\s*(\{\s*["']|\[\s*(\[\s*)?[{"'])""")
_SPACE = re.compile(r"\s*")
_PROSE = re.compile(r'[ \t,]*[^\s,{\["]')
_OPEN_LINE = re.compile(r'.*[\[\]{}",:][ \t]*$', re.MULTILINE)


def looks_like_json(text: str) -> bool:
    """True for malformed JSON too, but not for a prompt that only begins with a bracket."""
    if not _START.match(text):
        return False
    text = text.lstrip()
    try:
        return not _PROSE.match(text, json.JSONDecoder().raw_decode(text)[1])
    except json.JSONDecodeError as error:
        return error.lineno > 1 or error.msg.startswith("Unterm") or bool(_OPEN_LINE.match(text))
    except (ValueError, RecursionError):
        return True


def json_records(text: str, path: Path) -> list[Record]:
    values = list(_values(text, path))
    if len(values) != 1:
        return values
    whole = values[0].value
    entries = _unwrap(fields_of(whole), path) if isinstance(whole, dict) else whole
    if not isinstance(entries, list):
        return values
    if entries and is_conversation(entries):
        return [Record(entries, str(path))]
    return [Record(entry, f"{path}, entry {n}") for n, entry in enumerate(entries, 1)]


def _values(text: str, path: Path) -> Iterator[Record]:
    decoder, line, start, end = json.JSONDecoder(object_pairs_hook=_reject_repeated_keys), 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line, start = line + text.count("\n", start, space.end()), space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            found = text[error.pos : error.pos + 12].partition("\n")[0]
            raise SetupError(
                f"{path}, line {error.lineno} is not valid JSON ({error.msg}: "
                f"{repr(found) if found else 'the end'}); write one object per line, or one list, "
                "with double quotes and no comments or trailing commas."
            ) from None
        except (ValueError, RecursionError) as error:
            raise SetupError(
                f"{path}, line {line} is not valid JSON ({first_line(error)}); "
                "write one object per prompt."
            ) from None
        yield Record(value, f"{path}, line {line}")


def _reject_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of a repeated key, `json` would silently keep the last value."""
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = [key for key, _ in pairs]
        if repeated := next((key for key in (*KEYS, *_LISTS) if keys.count(key) > 1), None):
            raise ValueError(f'an object repeats "{repeated}"')
    return result


def _unwrap(fields: dict[str, Any], path: Path) -> list[Any] | None:
    """The records of a file that is one object, or None if the object is itself the record."""
    lists = [name for name in _LISTS if _holds_records(fields.get(name))]
    key = prompt_key(fields)
    if key and lists:
        raise ambiguous_keys(str(path), key, lists[0])
    if set(PLURAL_KEYS) <= set(lists):
        raise ambiguous_keys(str(path), *PLURAL_KEYS)
    if key:
        return _rows(fields, key, path) if _is_column(key, fields[key]) else None
    if not lists:
        return next((fields[name] for name in _LISTS if fields.get(name) == []), None)
    records: list[Any] = fields[lists[0]]
    if isinstance(names := fields.get("columns"), list) and _all_lists(records):  # pandas' "split"
        return [dict(zip(map(str, names), row, strict=False)) for row in records]
    return records


def _holds_records(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, str | dict | list) for item in value)


def _all_lists(values: list[Any]) -> bool:
    return all(isinstance(value, list) for value in values)


def _is_column(key: str, value: Any) -> bool:
    """A list with a value per record or, as pandas writes by default, an object by row number."""
    if isinstance(value, dict):
        return all(map(str.isdigit, value))
    if not isinstance(value, list) or is_conversation(value):
        return False
    return key != "turns" or _all_lists(value)


def _rows(fields: dict[str, Any], key: str, path: Path) -> list[dict[str, Any]]:
    """A field that is not a column holds for every row."""
    index = fields[key] if isinstance(fields[key], dict) else range(len(fields[key]))
    columns = {}
    for name, values in fields.items():
        if isinstance(values, dict) and isinstance(index, dict):
            columns[name] = [values.get(row) for row in index]
        elif isinstance(values, list) and len(values) == len(index):
            columns[name] = values
        elif isinstance(values, list) and name in ("input", "context"):
            raise SetupError(f'{path}: "{key}" and "{name}" differ in length; make them equal.')
    return [
        fields | dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
    ]
