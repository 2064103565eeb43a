"""Speculative Verification: exact speculative decoding, in process or inside Triton."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sv_backend.errors import GenerationError, RequestError, SetupError, SVError
from sv_backend.request import SamplingParams

if TYPE_CHECKING:
    from sv_backend.serving.llm import LLM

__all__ = ["LLM", "GenerationError", "RequestError", "SVError", "SamplingParams", "SetupError"]


def __getattr__(name: str) -> Any:
    # `LLM` pulls in torch, which the command line must not wait for.
    if name == "LLM":
        return import_module("sv_backend.serving.llm").LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
