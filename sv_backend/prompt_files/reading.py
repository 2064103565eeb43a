"""Reads prompt files: plain text, tables, and JSON in the layouts of the common data sets."""

import io
import json
import logging
import re
from importlib.resources import files
from pathlib import Path

from sv_backend.errors import SetupError
from sv_backend.prompt_files.json_files import json_records, looks_like_json
from sv_backend.prompt_files.records import (
    PLURAL_KEYS,
    Entry,
    Messages,
    Record,
    fields_of,
    normalize_name,
    prompt_of,
)
from sv_backend.prompt_files.tables import looks_like_table, table_records

log = logging.getLogger(__name__)

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_BINARY = (".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".docx", ".pdf", ".rtf", ".gz", ".zip")
_MARKUP = (".yaml", ".yml", ".toml", ".xml")  # whose lines would pass for prompts
_FENCE = re.compile(r"```\w*[ \t]*")


def default_prompts() -> list[Entry]:
    """A model-written set: short, and varied in subject and form."""
    return [*files("sv_backend.bench").joinpath("prompts.txt").read_text("utf-8").splitlines()]


def as_messages(entry: Entry) -> Messages:
    return [{"role": "user", "content": entry}] if isinstance(entry, str) else entry


def as_text(entry: Entry) -> str:
    return "\n\n".join(message["content"] for message in as_messages(entry))


def read_prompts(path: Path, all_turns: bool = False) -> list[Entry]:
    """A conversation is cut after a user's turn, for the model to answer, unless `all_turns`."""
    records = _records(_strip_code_fence(_read_text(path)), path)
    prompts = [prompt for record in records if (prompt := prompt_of(record, all_turns))]
    if not prompts:
        remedy = "end each conversation with a user's turn" if records else "write one per line"
        raise SetupError(f"{path} holds no prompts; {remedy}.")
    if skipped := len(records) - len(prompts):
        log.warning("Skipped %d conversations in %s that have no user's turn.", skipped, path)
    if count := sum(bool(fields_of(record.value).get("tools")) for record in records):
        log.warning("%d entries of %s define tools, which the prompts leave out.", count, path)
    return prompts


def _records(text: str, path: Path) -> list[Record]:
    suffix = path.suffix.lower()
    if not text.strip():
        return []
    if suffix in _JSON or (suffix not in _TABLES and looks_like_json(text)):
        return json_records(text, path)
    if suffix in _TABLES or looks_like_table(text):
        return table_records(text, path)
    lines = list(filter(None, map(str.strip, text.split("\n"))))
    if lines[1:] and normalize_name(lines[0]) in ("prompt", "question", *PLURAL_KEYS):
        log.warning("The first line of %s, %r, is taken for a header.", path, lines.pop(0))
    return [Record(line, str(path)) for line in lines]


def _read_text(path: Path) -> str:
    if path.suffix.lower() in _BINARY + _MARKUP:
        raise SetupError(
            f"{path} is in a format that is not read; save it as CSV in UTF-8, or as JSON Lines."
        )
    try:
        data = path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()  # any UTF
    except OSError as error:
        raise SetupError(f"Cannot read {path} ({error.strerror}); check the path.") from None
    except UnicodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise SetupError(f"{path}, line {line} has a NUL byte; remove it, and save it as UTF-8.")
    return text.replace("\n\ufeff", "\n")  # each of several joined files may bring a BOM


def _strip_code_fence(text: str) -> str:
    """Removes a Markdown code fence around the whole text, and keeps the line numbers."""
    first, _, rest = text.strip().partition("\n")
    if not _FENCE.fullmatch(first) or not rest.endswith("\n```") or rest.count("\n```") > 1:
        return text
    return text.replace(first, "", 1).rstrip().removesuffix("```")
