"""The trace that `sv calibrate` records and `sv bench --gpu` replays."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter

from sv_backend.errors import SetupError

_Percent = Annotated[int, Field(ge=0, le=100)]


@dataclass(frozen=True)
class Trace:
    """Consecutive positions of real text, each with the draft's best K tokens."""

    source: str
    by_draft: np.ndarray  # [N, K] each token's predicted chance, from the draft's signals alone
    by_both: np.ndarray  # [N, K] with the companion's too
    ranks: np.ndarray  # [N] of the target's token among the K; K if it is none of them

    @classmethod
    def read(cls, path: Path) -> "Trace":
        with suppress(OSError, ValueError):
            saved: _Trees | _Chains = TypeAdapter(_Trees | _Chains).validate_json(path.read_bytes())
            trace = saved.trace()
            if trace.by_draft.shape == trace.by_both.shape == (len(trace.ranks), trace.width):
                return trace
        raise SetupError(f"{path} is not a trace; name a file that `sv calibrate --trace` wrote.")

    @property
    def width(self) -> int:
        return int(self.by_draft.shape[-1])

    def to_json(self) -> str:
        return _Trees.of(self).model_dump_json() + "\n"


class _Trees(BaseModel):
    source: str
    by_draft_percent: list[list[_Percent]]
    by_both_percent: list[list[_Percent]]
    ranks: str = Field(pattern="^[0-9]+$")

    @classmethod
    def of(cls, trace: Trace) -> Self:
        by_draft, by_both = np.rint(100 * np.stack([trace.by_draft, trace.by_both])).tolist()
        ranks = "".join(map(str, trace.ranks))
        return cls(
            source=trace.source, by_draft_percent=by_draft, by_both_percent=by_both, ranks=ranks
        )

    def trace(self) -> Trace:
        by_draft, by_both = np.array([self.by_draft_percent, self.by_both_percent]) / 100
        return Trace(self.source, by_draft, by_both, np.array([*self.ranks], int))


class _Chains(BaseModel):
    """The first release recorded the draft's first choice, and predictions with a companion."""

    source: str
    predicted_percent: list[Annotated[float, Field(ge=0, le=100)]]
    matched: str = Field(pattern="^[01]+$")

    def trace(self) -> Trace:
        by_both, ranks = np.c_[self.predicted_percent] / 100, 1 - np.array([*self.matched], int)
        return Trace(self.source, np.full_like(by_both, 1 - ranks.mean()), by_both, ranks)
