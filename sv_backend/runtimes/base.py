"""The interface between the engine and whatever runs a model."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from sv_backend.batch import Batch


@dataclass(frozen=True)
class Spec:
    """What the engine must know of a loaded model."""

    vocab_size: int  # width of the logits, and bound on the ids fed
    max_len: int  # positions per request
    max_tokens: int  # tokens per call
    block_size: int  # positions per cache block
    block_bytes: int
    workspace_bytes: int  # peak memory of one call, logits and cache aside
    buckets: tuple[int, ...] = ()  # ascending token counts that a call is padded up to


class Runtime(Protocol):
    """Stores keys and values in the blocks it is told to. It keeps no record of requests, so
    rolling back is nothing but a smaller start in the next batch."""

    spec: Spec
    device: torch.device

    def allocate(self, blocks: int) -> None:
        """Make the cache. Called once, after all models have been loaded."""

    def forward(self, batch: Batch) -> Tensor:
        """Float32 logits [R, vocab_size] on the device, which the caller owns."""


def forward_in_parts(runtime: Runtime, batch: Batch) -> Tensor:
    """Like `forward`, for a batch of any number of tokens."""
    parts = [runtime.forward(part) for part in batch.split(runtime.spec.max_tokens)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
