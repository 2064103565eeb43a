"""One Triton request, read from arrays and answered in arrays. Knows nothing of the backend API."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from sv_backend.errors import RequestError
from sv_backend.request import Request
from sv_backend.serving.loop import EngineLoop
from sv_backend.serving.output import Output
from sv_backend.serving.prompts import sibling
from sv_backend.serving.triton.inputs import Arrays, Row, read_params, read_prompt, read_row
from sv_backend.serving.triton.tensors import MAX_ROWS, NUMPY_TYPES, OUTPUTS


@dataclass
class _Sequence:
    request: Request
    row: Row
    batch_index: int
    sequence_index: int
    echo: str  # goes in front of the first text
    drafted: int = 0
    verified: int = 0
    accepted: int = 0
    logprob: float = 0.0


class Call:
    """Each row of the batch axis is a prompt with its own parameters."""

    def __init__(self, inputs: Arrays, loop: EngineLoop, as_bls: bool, timeout: float) -> None:
        reader = loop.reader
        count = max(map(len, inputs.values()), default=1)
        rows = [read_row(inputs, index, reader) for index in range(count)]
        self.stream = any(row.get("stream") for row in rows)

        limits = [row["timeout_seconds"] for row in rows if "timeout_seconds" in row]
        if not all(limit > 0 for limit in limits):
            raise RequestError("timeout_seconds must be above 0; leave it out for no limit.")
        self.deadline = time.monotonic() + min([timeout or math.inf, *limits])

        widths = [row.get("num_return_sequences", 1) for row in rows]
        if min(widths) < 1 or sum(widths) > MAX_ROWS:
            raise RequestError(
                f"num_return_sequences must be at least 1, and total at most {MAX_ROWS}."
            )
        loop.check_room(sum(widths))  # before the cost of tokens and grammars
        self._sequences: list[_Sequence] = []
        for index, (row, width) in enumerate(zip(rows, widths, strict=True)):
            params, prompt = read_params(row, reader, as_bls), read_prompt(row, reader)
            first = reader.request(prompt, params)
            others = [sibling(first, number) for number in range(1, width)]
            echo = ""
            # `tensorrt_llm_bls` echoes by default, but never while streaming.
            if not row.get("exclude_input_in_output", not as_bls) and not (as_bls and self.stream):
                echo = row.get("text_input") or reader.tokenizer.decode(first.prompt)
            for number, request in enumerate([first, *others]):
                self._sequences.append(_Sequence(request, row, index, number, echo))
        self.requests = [sequence.request for sequence in self._sequences]

    def outputs(self, delta: Output) -> Arrays:
        """Each delta must come here once, in order."""
        sequence = self._sequences[delta.index]
        row, text, sequence.echo = sequence.row, sequence.echo + delta.text, ""
        values: dict[str, Any] = {
            "batch_index": [sequence.batch_index],
            "sequence_index": [sequence.sequence_index],
            "text_output": text.encode(),
            "finish_reason": (delta.finish_reason or "").encode(),
        }
        if row.get("return_output_ids"):
            values["output_ids"] = delta.token_ids
        if row.get("return_num_input_tokens"):
            values["num_input_tokens"] = [len(sequence.request.prompt)]
        if row.get("return_num_output_tokens"):
            values["num_output_tokens"] = [len(delta.token_ids)]
        if delta.logprobs is not None:
            pairs = zip(delta.token_ids, delta.logprobs, strict=True)
            logprobs = [entry[token] for token, entry in pairs]
            sequence.logprob += sum(logprobs)
            values |= {"output_log_probs": [logprobs], "cum_log_probs": [sequence.logprob]}
        if row.get("return_perf_metrics"):
            values |= {name: [value] for name, value in _performance(sequence, delta).items()}
        return {name: np.array([v], NUMPY_TYPES[OUTPUTS[name].type]) for name, v in values.items()}


def _performance(sequence: _Sequence, delta: Output) -> dict[str, float]:
    sequence.drafted += delta.drafted
    sequence.verified += delta.verified
    sequence.accepted += delta.accepted
    history = sequence.request.history
    return {
        "total_draft_tokens": sequence.drafted,
        "total_verified_draft_tokens": sequence.verified,
        "total_accepted_draft_tokens": sequence.accepted,
        "acceptance_rate": sequence.accepted / max(sequence.drafted, 1),
        "kv_cache_alloc_new_blocks": history.blocks - history.reused_blocks,
        "kv_cache_reused_blocks": history.reused_blocks,
        "kv_cache_alloc_total_blocks": history.blocks,
        "arrival_time_ns": history.arrived,
        "first_scheduled_time_ns": history.scheduled,
        "first_token_time_ns": history.first_token,
        "last_token_time_ns": history.last_token,
    }
