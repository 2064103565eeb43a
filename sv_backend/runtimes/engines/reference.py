"""What transformers predicts for a few short texts, and the replay that holds an engine to it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from sv_backend.batch import Batch, ragged
from sv_backend.config import Role
from sv_backend.errors import SetupError
from sv_backend.manifest import REBUILD, BuiltModel
from sv_backend.runtimes.base import Runtime, forward_in_parts

# Per call and request: true tokens fed, then false ones that the next call rolls back. There are
# prompts alone and beside decoding, single tokens, idle requests, and a page boundary at 32.
_CALLS = (
    ((20, 0), (19, 2), (5, 1)),
    ((1, 0), (1, 0), (1, 0)),
    ((2, 1), (0, 0), (1, 1)),
    ((0, 0), (2, 0), (22, 2)),
    ((3, 2), (3, 3), (0, 0)),
    ((9, 1), (9, 0), (4, 1)),
    ((1, 0), (1, 0), (1, 0)),
    ((2, 2), (1, 1), (2, 0)),
)
LENGTH = 40

# In nats. Rounding stays well below these; a wrong mask, position or cache costs whole nats.
_TOLERANCES = {"float32": 0.01, "float16": 0.1, "bfloat16": 0.5}
_QUANTIZED_TOLERANCES = {"int8": 0.75, "fp8": 0.75, "int4-awq": 1.5, "int4": 2.0}


def tolerance(model: BuiltModel) -> float:
    if model.quantization:
        return _QUANTIZED_TOLERANCES[model.quantization]
    return _TOLERANCES[model.dtype]


@dataclass(frozen=True)
class Comparison:
    role: Role
    positions: int
    same_top_token: int
    error: float  # of the worst call: the mean gap between log-probabilities
    tolerance: float

    @property
    def matches(self) -> bool:
        return self.error <= self.tolerance

    def require_match(self) -> None:
        if not self.matches:
            raise SetupError(
                f"The {self.role}'s engine disagrees with transformers by {self.error:.3g} nats, "
                f"where {self.tolerance} is allowed; {REBUILD} with another --dtype or --runtime, "
                "or with less quantisation."
            )


@dataclass(frozen=True)
class Reference:
    tokens: Tensor  # [requests, length]
    ids: Tensor  # [requests, length, K] the likeliest next tokens, best first
    logprobs: Tensor  # [requests, length, K]

    def save(self, path: Path) -> None:
        save_file(asdict(self), path)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**load_file(path))

    def replay(self, runtime: Runtime, blocks: int, max_requests: int) -> tuple[int, int, float]:
        """Positions compared, those with the same top token, and the worst call's error.

        It uses as much of the texts as `blocks` can hold, and scribbles on the cache.
        """
        spec = runtime.spec
        length = min(self.tokens.shape[1], blocks * spec.block_size)
        each = -(-length // spec.block_size)
        requests = min(len(self.tokens), blocks // each, max_requests)
        table = np.arange(requests * each, dtype=np.int32)[::-1].reshape(requests, each)

        known = np.zeros(requests, np.int64)
        errors, same = [], []
        for call in _CALLS:
            true, false = np.array(call[:requests]).T
            ends = np.minimum(known + true, length)
            if not len(active := np.flatnonzero(ends > known)):
                continue
            starts = known[active]
            counts = np.minimum(ends + false, length)[active] - starts
            owners, offsets = ragged(counts)
            texts, positions = active[owners], starts[owners] + offsets
            is_true = positions < ends[texts]
            tokens = (self.tokens[texts, positions] + torch.from_numpy(~is_true)) % spec.vocab_size
            rows = np.flatnonzero(is_true)
            batch = Batch(tokens.to(runtime.device), starts, counts, table[active], rows)
            logits = forward_in_parts(runtime, batch)
            known = ends

            cells = texts[rows], positions[rows]
            ids = self.ids[cells].to(runtime.device)
            gaps = logits.log_softmax(1).gather(1, ids).cpu() - self.logprobs[cells]
            errors.append(gaps.abs().mean().nan_to_num(torch.inf, torch.inf).item())
            same += (logits.argmax(1) == ids[:, 0]).tolist()
        return len(same), sum(same), max(errors)
