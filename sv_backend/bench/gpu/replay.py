"""Random weights agree on nothing, so predictions and verdicts come from a recorded trace.

All the real work is still done, and its result then replaced.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from sv_backend.drafters.base import Proposal
from sv_backend.errors import SetupError
from sv_backend.policies.auto.policy import Auto
from sv_backend.policies.base import PolicyContext
from sv_backend.policies.trimming import Trimming
from sv_backend.request import Request
from sv_backend.runner.spec_batch import LogitRows, SpecBatch
from sv_backend.sampling.acceptance import Coupled
from sv_backend.scheduling.scheduler import Scheduler


class _Saved(BaseModel):
    source: str
    predicted_percent: list[Annotated[float, Field(ge=0, le=100)]]
    matched: str = Field(pattern="^[01]+$")


@dataclass(frozen=True)
class Trace:
    """Consecutive positions of real text. A request's seed says where in it the request starts."""

    source: str
    predicted: np.ndarray
    matched: np.ndarray

    @classmethod
    def read(cls, path: Path | None = None) -> Self:
        """By default, that of the SmolLM2 triple."""
        path = path or Path(__file__).with_name("trace.json")
        with suppress(OSError, ValidationError):
            saved = _Saved.model_validate_json(path.read_bytes())
            if len(saved.predicted_percent) == len(saved.matched):
                predicted = np.array(saved.predicted_percent) / 100
                return cls(saved.source, predicted, np.array([*saved.matched]) == "1")
        raise SetupError(f"{path} is not a trace; name a file that `sv calibrate --trace` wrote.")

    def index(self, seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return (seeds.astype(np.int64) + positions) % len(self.matched)

    def predictions(self, batch: SpecBatch) -> np.ndarray:
        """[B, depth], as made with a companion."""
        seeds = batch.table.sampling["seed"][batch.plan.slots, None]
        positions = batch.plan.lengths[:, None] + np.arange(batch.depth)
        predicted: np.ndarray = self.predicted[self.index(seeds, positions)]
        return predicted


class ReplayedVerdicts(Coupled):
    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def choose(self, scores: Tensor, rows: LogitRows, draft_probs: Tensor) -> Tensor:
        tokens, batch = super().choose(scores, rows, draft_probs), rows.batch
        if len(which := np.flatnonzero(rows.offsets < batch.plan.depths[rows.req_indices])):
            drafted = rows[which]
            hit = self._trace.matched[self._trace.index(drafted.params["seed"], drafted.positions)]
            x = batch.drafts[drafted.cells]
            other = (x + 1) % scores.shape[1]  # a fixed token would give lookups their matches
            tokens[batch.upload(which)] = torch.where(batch.upload(hit), x, other)
        return tokens


class ReplayedPredictions(Trimming):
    def __init__(self, trace: Trace, context: PolicyContext) -> None:
        super().__init__(context)
        self._trace = trace

    def predict(self, batch: SpecBatch, proposal: Proposal) -> np.ndarray:
        super().predict(batch, proposal)
        return self._trace.predictions(batch)


class ReplayedAuto(Auto):
    """A trace holds no predictions from the draft alone, and no verdicts on siblings. So without
    its companion `auto` knows only the mean acceptance, and no sibling is ever right."""

    def __init__(self, trace: Trace, context: PolicyContext) -> None:
        super().__init__(context)
        self._trace = trace

    def predict(self, batch: SpecBatch, proposal: Proposal) -> np.ndarray:
        chances = super().predict(batch, proposal)
        for predictor, rows, recorded in self._predictions:
            chances[rows] = recorded[rows] = self._trace.matched.mean()
            if predictor is self.predictor:
                chances[rows] = recorded[rows] = self._trace.predictions(batch)[rows]
        return chances


class PromptsSkipped(Scheduler):
    """Requests start as if all models had read their prompts: only decoding is timed."""

    def _start(self, request: Request, blocks: list[int], cached: int) -> None:
        super()._start(request, blocks, cached)
        slot = self.running[request]
        for counts in self.table.cached.values():
            counts[slot] = self.table.lengths[slot] - 1
