"""Splits a table into records, finding its separator and its header row."""

import ast
import csv
import io
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from sv_backend.errors import SetupError
from sv_backend.prompt_files.records import (
    PLURAL_KEYS,
    TEXT_KEYS,
    TURN_KEYS,
    Record,
    is_conversation,
    normalize_name,
)

_HEADINGS = (*TEXT_KEYS, *PLURAL_KEYS, *TURN_KEYS)  # of the prompts' column, by precedence
_BESIDE_INSTRUCTION = ("input", "context", "system")
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20
_NAME = re.compile(r"[\w#.-]+( [\w#.()%-]+){0,2}")  # what a heading looks like, unlike a sentence
_BARE_HEADER = re.compile(r"[a-z_]\w*([,;\t|][a-z_]\w*)+", re.IGNORECASE)
_RULE = re.compile(r"[\s:]*(--[-\s:]*)?")  # an empty row, or the line under a Markdown header
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return list(map(normalize_name, self.cells))

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def heading(self) -> str | None:
        """The name of the prompts' column, if this row is taken as the header."""
        names = self.names
        return next((name for name in _HEADINGS if name in names), None)

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class _Table(NamedTuple):
    header: _Row
    body: list[_Row]
    fault: str | None  # why it cannot be read this way


def looks_like_table(text: str) -> bool:
    """Whether its first line is a header, and not a sentence with the word "text" in it."""
    line = text.lstrip().partition("\n")[0].strip().replace('"', "")
    if "\t" in line or _BARE_HEADER.fullmatch(line) or (line[:1] == line[-1:] == "|"):
        return bool(_Row(1, re.split("\t" if "\t" in line else "[,;|]", line)).heading)
    return False


def table_records(text: str, path: Path) -> list[Record]:
    """The separator is the one that gives the widest header, and under which every row fits."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    tabbed = path.suffix.lower() == ".tsv"
    # No text holds a NUL, so that separator keeps the lines of a single column whole.
    separators = dict.fromkeys("\t" * tabbed + _SEPARATORS + "\0")
    tables = [table for separator in separators if (table := _read(text, separator, tabbed))]
    if not tables:
        raise SetupError(
            f"No column of {path} holds prompts; name one of them prompt, question, instruction "
            "or text in a header row."
        )
    table = max(tables, key=lambda table: (table.header.width, not table.fault))
    if table.fault:
        raise SetupError(f"{path}, {table.fault}.")
    names, heading = table.header.names, table.header.heading or ""
    return [
        _record(dict(zip(names, row.cells, strict=False)), heading, f"{path}, line {row.line}")
        for row in table.body
    ]


def _read(text: str, separator: str, tabbed: bool) -> _Table | None:
    table = _find_table(*_quoted_rows(text, separator))
    if separator != "\t" or '"' not in text:
        return table
    # Tab-separated text is often written with no quoting, so a cell may begin with a quotation.
    plain = _find_table(_unquoted_rows(text), None)
    if not plain or plain.fault or (plain.header.width == 1 and not tabbed):
        return table
    if not table or table.fault:
        return plain if all(len(row.cells) >= plain.header.width for row in plain.body) else table
    # Both readings fit. They differ if a quoted cell spans lines that are whole rows themselves.
    spanning = next((row for row in table.body if "\n" in "".join(row.cells)), None)
    if spanning and all(1 < row.width == plain.header.width for row in plain.body):
        return table._replace(
            fault=f"line {spanning.line} opens a quote that a later line closes, so it is unclear "
            "where the row ends; save the file as CSV or JSON Lines"
        )
    return table


def _quoted_rows(text: str, separator: str) -> tuple[list[_Row], str | None]:
    """As spreadsheets write them. After a stray quote, the rows so far and the fault."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append(_Row(line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error:
        return rows, f'line {line} has a stray quote; quote the whole cell, and write "" inside it'
    return rows, None


def _unquoted_rows(text: str) -> list[_Row]:
    def unquote(cell: str) -> str:
        whole = _QUOTED.fullmatch(cell := cell.strip())
        return whole[1].replace('""', '"').strip() if whole else cell

    lines = enumerate(text.split("\n"), 1)
    return [_Row(number, list(map(unquote, line.split("\t")))) for number, line in lines]


def _find_table(rows: list[_Row], fault: str | None) -> _Table | None:
    rows = [row for row in rows if not _RULE.fullmatch("".join(row.cells))]
    top = next((n for n, row in enumerate(rows[:_TITLE_ROWS]) if row.heading), None)
    if top is None:
        return None
    for n in range(top + 1, min(len(rows) - 1, _TITLE_ROWS)):
        header, row = rows[top], rows[n]
        if row.names == header.names or not _could_be_header(row, rows[n + 1]):
            continue
        if header.width == 1 and (row.width > 1 or n == top + 1):  # that was only a title
            top = n
        elif header.width > 1 and not _NAME.fullmatch(_prompt_cell(row, rows[n + 1])):
            fault = f"line {header.line} or {row.line} could be the header; delete the other"
    header, names = rows[top], rows[top].names
    # Files that were joined end to end repeat their header.
    body = [row for row in rows[top + 1 :] if row.width != header.width or row.names != names]
    return _Table(header, body, fault or _find_fault(header, body))


def _could_be_header(row: _Row, below: _Row) -> bool:
    named = all(_NAME.fullmatch(cell) for cell in row.cells if cell)
    return named and bool(row.heading) and len(below.cells) >= row.width


def _prompt_cell(header: _Row, row: _Row) -> str:
    return row.cell(header.names.index(header.heading or ""))


def _find_fault(header: _Row, body: list[_Row]) -> str | None:
    if header.names.count(header.heading or "") > 1:
        return f"line {header.line} has two columns named {header.heading}; rename one"
    if header.width == 1 and body and _BARE_HEADER.fullmatch(",".join(body[0].cells)):
        return (
            f"line {header.line} or {body[0].line} could be the header; delete the title, and "
            "name a column prompt"
        )
    for row in body:
        if any(row.cells[len(header.cells) :]):
            return f"line {row.line} has more cells than the header; quote its text"
    return None


def _record(cells: dict[str, str], heading: str, where: str) -> Record:
    if not (text := cells.get(heading)):
        raise SetupError(f"{where} has no {heading}; fill or delete it.")
    if heading == "instruction":
        return Record({key: cells.get(key) for key in (heading, *_BESIDE_INSTRUCTION)}, where)
    turns = _as_list(text)
    if heading in TURN_KEYS and text.startswith("["):
        if turns is None:
            raise SetupError(f"{where}: its {heading} cannot be read; write them as a JSON list.")
        return Record({heading: turns}, where)
    return Record(turns if turns and is_conversation(turns) else text, where)


def _as_list(cell: str) -> list[Any] | None:
    """A list in a cell, as JSON or as pandas writes one."""
    if cell.startswith("[") and cell.endswith("]"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(value := parse(cell), list):
                    return value
    return None
