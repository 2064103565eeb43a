"""Reads one row of a Triton request's tensors."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from sv_backend.errors import RequestError
from sv_backend.request import MAX_BIASES, SamplingParams
from sv_backend.serving.prompts import Prompt, PromptReader
from sv_backend.serving.triton.tensors import INPUTS

Arrays = Mapping[str, np.ndarray]
Row = dict[str, Any]

_PROMPTS = ("text_input", "input_ids", "messages")
_GUIDES = {
    "json": "guided_json",
    "json_schema": "guided_json",
    "regex": "guided_regex",
    "ebnf_grammar": "guided_grammar",
}
_MAX_WORD = 256


def read_row(inputs: Arrays, index: int, reader: PromptReader) -> Row:
    row = {}
    for name, array in inputs.items():
        tensor, cells = INPUTS[name], array[index].ravel()
        if tensor.only is not None:
            if cells.size and cells[0] not in tensor.only:
                raise RequestError(f"{name} is not supported; leave it out, or at its default.")
            continue
        if name == "input_ids":
            reader.check_size(cells.size, "tokens")
        elif cells.size > MAX_BIASES:
            raise RequestError(f"{name} has {cells.size} entries; send at most {MAX_BIASES}.")
        values = cells.tolist()
        if tensor.type == "STRING":
            if name in _PROMPTS:
                reader.check_size(len(values[0]), "bytes")
            try:
                values = [value.decode() for value in values]
            except UnicodeDecodeError:
                raise RequestError(f"{name} is not valid UTF-8; send UTF-8 text.") from None
        row[name] = values if tensor.dims == (-1,) else values[0]
    return row


def read_prompt(row: Row, reader: PromptReader) -> Prompt:
    if sum(bool(row.get(name)) for name in _PROMPTS) != 1:
        raise RequestError(f"Give one prompt, not empty, as one of: {', '.join(_PROMPTS)}.")
    if row.get("messages"):
        try:
            messages = json.loads(row["messages"])
        except (ValueError, RecursionError):
            raise RequestError("messages is not valid JSON; send a list of messages.") from None
        return reader.render(messages)
    if ids := row.get("input_ids"):
        if not 0 < (length := row.get("input_lengths", len(ids))) <= len(ids):
            raise RequestError(f"input_lengths={length} is not valid; use 1 to {len(ids)}.")
        return list(ids[:length])
    return str(row["text_input"])


def read_params(row: Row, reader: PromptReader, as_bls: bool) -> SamplingParams:
    values: dict[str, Any] = {}
    for name, value in row.items():
        if isinstance(value, list) and INPUTS[name].param:
            value = [word for word in value if word]  # "" pads ragged rows
        if param := INPUTS[name].param:
            if param in values and values[param] != value:
                raise RequestError(f"{param} is given under both of its names; send only one.")
            values[param] = value

    # TensorRT-LLM reads 0 as unset, and decodes greedily when neither filter is set.
    unset = not values.get("top_k") and not values.get("top_p")
    if unset and (as_bls or "top_p" in values):
        values["top_k"] = 1
    if values.get("top_p") == 0:
        del values["top_p"]
    if "end_id" in row:  # takes the place of the model's own; -1 for none
        values["ignore_eos"] = True
        values["stop_token_ids"] = [] if row["end_id"] == -1 else [row["end_id"]]
    if row.get("return_log_probs"):
        values["logprobs"] = 0
    return SamplingParams(**values, **_guide(row), logit_bias=_bias(row, reader))


def _guide(row: Row) -> dict[str, Any]:
    kind, guide = row.get("guided_decoding_guide_type"), row.get("guided_decoding_guide")
    if not kind and not guide:
        return {}
    if kind not in _GUIDES or not (guide or kind == "json"):
        raise RequestError(
            f"guided_decoding_guide_type must be one of {', '.join(_GUIDES)}, and all but json "
            "need a guided_decoding_guide."
        )
    return {_GUIDES[kind]: guide or '{"type": "object"}'}


def _bias(row: Row, reader: PromptReader) -> dict[int, float] | None:
    words, weights = row.get("embedding_bias_words", []), row.get("embedding_bias_weights", [])
    if len(words) != len(weights) or any(len(word) > _MAX_WORD for word in words):
        raise RequestError(
            "embedding_bias_weights needs one weight for each of embedding_bias_words, "
            f"which may have up to {_MAX_WORD} characters."
        )
    bias: dict[int, float] = defaultdict(float)
    for word, weight in zip(words, weights, strict=True):
        for token in reader.word_ids(word):
            bias[token] += weight
    return bias or None
