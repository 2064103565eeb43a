"""Lets transformers 4, which TensorRT-LLM pins, read what transformers 5 saved."""

from typing import Any

import transformers
from packaging.version import Version

# Other architectures spell their rotary settings in ways of their own.
ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")


def is_installed() -> bool:
    return Version(transformers.__version__).major == 4


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """`rope_parameters` under its older names, which both versions read.

    Version 4 passes over the newer name, and takes a default base.
    """
    if not (parameters := config.get("rope_parameters")):
        return {}
    base = parameters.get("rope_theta") or config.get("rope_theta") or 10_000.0
    scaling = dict(config.get("rope_scaling") or parameters)
    scaling.pop("rope_theta", None)
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    return {"rope_theta": base, "rope_scaling": None if kind == "default" else scaling}
