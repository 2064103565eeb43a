"""Reads prompt files: plain text with a prompt per line, JSON Lines, or a JSON list."""

import json
from pathlib import Path
from typing import Any

from sv_backend.errors import SetupError

_KEYS = ("prompt", "question", "text", "turns")


def read_prompts(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"Cannot read {path} ({error.strerror}); check the path.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # UTF-16 with no byte-order mark decodes, to nonsense
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8.")

    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise SetupError(f"{path} is a table; save the prompts as .txt, .jsonl or .json.")
    if suffix in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith('{"'):
        if text.lstrip().startswith("["):
            entries = enumerate(_parse(text, path, 1), 1)
            prompts = [_prompt(entry, f"{path}, entry {n}") for n, entry in entries]
        else:
            prompts = [_prompt(_parse(line, path, n), f"{path}, line {n}") for n, line in lines]
    else:
        prompts = [line for _, line in lines]
    if not prompts:
        raise SetupError(f"{path} holds no prompts; write one per line.")
    return prompts


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise SetupError(
            f"{path}, line {line + error.lineno - 1} is not valid JSON ({error.msg}); "
            "write one object per line, or one list."
        ) from None


def _prompt(entry: Any, where: str) -> str:
    if isinstance(entry, dict):
        fields = {key.strip().lower(): value for key, value in entry.items()}
        entry = next((fields[key] for key in _KEYS if key in fields), None)
        if isinstance(entry, list) and entry:  # MT-Bench's turns
            entry = entry[0]
    if not isinstance(entry, str) or not entry.strip():
        raise SetupError(f"{where} has no prompt; put its text under one of: {', '.join(_KEYS)}.")
    return entry
