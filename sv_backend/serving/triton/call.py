"""One Triton request, read from arrays and answered in arrays. Knows nothing of the backend API."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sv_backend.errors import RequestError
from sv_backend.request import Request, SamplingParams
from sv_backend.serving.output import Output
from sv_backend.serving.prompts import PromptReader
from sv_backend.serving.triton.tensors import INPUTS

Arrays = Mapping[str, np.ndarray]


class Call:
    """Each row of the batch axis is a prompt with its own parameters."""

    def __init__(self, inputs: Arrays, reader: PromptReader) -> None:
        rows = [_row(inputs, index) for index in range(len(inputs["text_input"]))]
        self.stream = any(row.get("stream") for row in rows)
        self.requests = [_request(row, reader) for row in rows]

    def outputs(self, delta: Output) -> Arrays:
        counts = {
            "batch_index": delta.index,
            "num_output_tokens": len(delta.token_ids),
            "total_draft_tokens": delta.drafted,
            "total_verified_draft_tokens": delta.verified,
            "total_accepted_draft_tokens": delta.accepted,
        }
        return {
            "text_output": np.array([delta.text.encode()], object),
            "finish_reason": np.array([(delta.finish_reason or "").encode()], object),
            **{name: np.array([[count]], np.int32) for name, count in counts.items()},
        }


def _row(inputs: Arrays, index: int) -> dict[str, Any]:
    row = {}
    for name, array in inputs.items():
        values = array[index].ravel().tolist()
        if INPUTS[name].type == "STRING":
            try:
                values = [value.decode() for value in values]
            except UnicodeDecodeError:
                raise RequestError(f"{name} is not valid UTF-8; send UTF-8 text.") from None
        row[name] = values if INPUTS[name].dims == (-1,) else values[0]
    return row


def _request(row: dict[str, Any], reader: PromptReader) -> Request:
    values = {param: value for name, value in row.items() if (param := INPUTS[name].param)}
    values["stop"] = [stop for stop in values.get("stop", ()) if stop]  # "" pads ragged rows
    return reader.request(row["text_input"], SamplingParams(**values))
