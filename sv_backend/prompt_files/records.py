"""Finds the prompt in one record of a prompt file: a JSON value, or a table's row."""

import reprlib
import unicodedata
from typing import Any, NamedTuple

from sv_backend.errors import SetupError

Messages = list[dict[str, Any]]
Entry = str | Messages

# Where a record keeps its prompt, in order of precedence. Alpaca's `text` holds the answer too, so
# `instruction` comes before it.
TURN_KEYS = ("messages", "conversations", "conversation", "turns")
TEXT_KEYS = ("prompt", "question", "instruction", "text", "text_input", "problem", "query")
KEYS = (*TURN_KEYS, *TEXT_KEYS)
PLURAL_KEYS = ("prompts", "questions")

_ROLES = {"human": "user", "prompter": "user"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model", "ai", "bot"), "assistant"
)
_OTHER_ROLES = ("system", "developer", "assistant", "tool", "function", "ipython", "observation")
_TOOL_FIELDS = ("tool_calls", "tool_call_id", "name")


class Record(NamedTuple):
    value: Any
    where: str  # the file, and the place in it


def normalize_name(name: str) -> str:
    """A key, heading or role in lower case, without quotes, padding or Unicode variants."""
    return unicodedata.normalize("NFKC", name).strip().strip('"').lower()


def fields_of(value: Any) -> dict[str, Any]:
    """An object's fields that are not null. For a line of an OpenAI batch, its request's."""
    if not isinstance(value, dict):
        return {}
    fields = {normalize_name(str(key)): item for key, item in value.items() if item is not None}
    return fields_of(fields["body"]) if isinstance(fields.get("body"), dict) else fields


def prompt_key(fields: dict[str, Any]) -> str | None:
    """A number under a name such as `turns` is only a count."""
    present = (key for key in KEYS if key in fields)
    return next((k for k in present if k in TEXT_KEYS or not isinstance(fields[k], int)), None)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(
        turn.keys() & {"role", "from"} and not turn.keys() & {"prompt", "question", "instruction"}
        for turn in map(fields_of, value)
    )


def prompt_of(record: Record, all_turns: bool) -> Entry:
    """Empty for a conversation in which the user says nothing."""
    value, where = record
    fields, key = fields_of(value), None
    if isinstance(value, dict):
        key = prompt_key(fields)
        if plural := next((k for k in PLURAL_KEYS if isinstance(fields.get(k), list)), None):
            if key:
                raise ambiguous_keys(where, key, plural)
            raise SetupError(f"{where} has a list of {plural}; give each an entry of its own.")
        value = fields[key] if key else None

    if is_conversation(value):
        turns = _conversation(list(map(fields_of, value)), where, all_turns)
        return turns and _with_system(turns, fields, where)
    if isinstance(value, list):
        if len(value) > 1 and key not in TURN_KEYS:
            raise SetupError(
                f"{where} has a list that could be several prompts or one conversation; give each "
                'prompt an entry of its own, or put a conversation under "turns".'
            )
        value = fields_of(value[0]).get("content", value[0])  # MT-Bench's, and Arena-Hard's
    if key == "instruction":
        return _instruction(fields, where)
    return _require_text(value, where)


def ambiguous_keys(where: str, single: str, plural: str) -> SetupError:
    return SetupError(
        f'{where} has both "{single}" and "{plural}", so it is unclear which to use; keep one.'
    )


def _require_text(value: Any, where: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise SetupError(f"{where} has no prompt; put its text under one of: {', '.join(KEYS)}.")
    return value


def _instruction(fields: dict[str, Any], where: str) -> Entry:
    """Alpaca's layout, with Dolly's `context` and LLaMA-Factory's `system` and `history`."""
    parts = [_optional_text(fields, key, where) for key in ("instruction", "input", "context")]
    text = _require_text("\n\n".join(filter(str.strip, parts)), where)
    history = fields.get("history") or []
    if not isinstance(history, list) or not all(map(_is_exchange, history)):
        raise SetupError(f"{where} has a bad history; write it as [[question, answer], ...].")
    said = [*(turn for exchange in history for turn in exchange), text]
    turns = [{"role": ("user", "assistant")[n % 2], "content": one} for n, one in enumerate(said)]
    messages = _with_system(turns, fields, where)
    return messages if len(messages) > 1 else text


def _is_exchange(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, str]


def _optional_text(fields: dict[str, Any], key: str, where: str) -> str:
    if not isinstance(text := fields.get(key, ""), str):
        raise SetupError(f'{where}: "{key}" is not text; write it as one string.')
    return text


def _with_system(turns: Messages, fields: dict[str, Any], where: str) -> Messages:
    """Some layouts keep the system prompt beside the turns."""
    system = _content(fields.get("system", ""), where)
    if not system.strip() or turns[0]["role"] == "system":
        return turns
    return [{"role": "system", "content": system}, *turns]


def _conversation(turns: list[dict[str, Any]], where: str, all_turns: bool) -> Messages:
    """Up to the user's last turn; for ShareGPT, whose logs outgrow any context, the first."""
    roles = [normalize_name(str(turn.get("role", turn.get("from")))) for turn in turns]
    roles = [_ROLES.get(role, role) for role in roles]
    ends = [n for n, role in enumerate(roles, 1) if role == "user"]
    if all_turns:
        end = len(turns)
    elif ends and "from" in turns[0]:
        end = ends[0]
    else:
        end = max(ends, default=0)
        if unknown := [role for role in roles[end:] if role not in _OTHER_ROLES]:  # may be the user
            raise SetupError(
                f"{where} has the unknown role {reprlib.repr(unknown[0])}; use system, user, "
                "assistant or tool."
            )
    return [_message(role, turn, where) for role, turn in zip(roles[:end], turns, strict=False)]


def _message(role: str, turn: dict[str, Any], where: str) -> dict[str, Any]:
    content = next((turn[key] for key in ("content", "value", "text") if key in turn), None)
    if content is None and "tool_calls" not in turn:
        raise SetupError(f"{where} has a message with no content; fill or delete it.")
    tool_fields = {key: turn[key] for key in _TOOL_FIELDS if key in turn}
    return {"role": role, "content": _content(content or "", where), **tool_fields}


def _content(content: Any, where: str) -> str:
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [fields_of(part).get("text", part) for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise SetupError(f"{where} has a message that is not text; remove images and audio.")
    return "\n".join(texts)
