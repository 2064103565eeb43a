"""Writes a Triton model repository."""

import json
from pathlib import Path

from sv_backend.config import Settings
from sv_backend.serving.triton.tensors import INPUTS, MAX_ROWS, OUTPUTS, Tensor

_MODEL_PY = """\
from sv_backend.serving.triton.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
"""


def write_repository(folder: Path, settings: Settings) -> None:
    version = folder / "sv" / "1"
    version.mkdir(parents=True, exist_ok=True)
    (version / "model.py").write_text(_MODEL_PY)
    (version.parent / "config.pbtxt").write_text(_config(settings), encoding="utf-8")


def _config(settings: Settings) -> str:
    values = settings.model_dump(exclude_unset=True, exclude_none=True)
    lines = [
        'backend: "python"',
        "",
        "# Any engine setting can go here, under the name that it has in Python.",
        *(
            # A JSON string is also a protobuf text string.
            f'parameters {{ key: "{name}" value {{ string_value: {_quote(value)} }} }}'
            for name, value in values.items()
        ),
        "",
        "# Prompts in one request. The engine's own batch is the parameter max_batch_size.",
        f"max_batch_size: {MAX_ROWS}",
        "model_transaction_policy { decoupled: true }",
        "# One instance holds all the models and picks its own device.",
        "instance_group { count: 1 kind: KIND_CPU }",
        "",
        *(_declare("input", name, tensor) for name, tensor in INPUTS.items()),
        "",
        *(_declare("output", name, tensor) for name, tensor in OUTPUTS.items()),
    ]
    return "\n".join(lines) + "\n"


def _quote(value: object) -> str:
    return json.dumps(str(value), ensure_ascii=False)


def _declare(kind: str, name: str, tensor: Tensor) -> str:
    optional = " optional: true" if kind == "input" and name != "text_input" else ""
    fields = f'name: "{name}" data_type: TYPE_{tensor.type} dims: {list(tensor.dims)}'
    return f"{kind} {{ {fields}{optional} }}"
