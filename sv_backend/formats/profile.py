"""The file that `sv calibrate` writes: the helpers' recorded signals, and each model's timings.

It holds signals and verdicts rather than weights, so it outlives changes to the estimator. Every
later release must open format 1. A new field needs a default, and a change to the meaning of a
field or a signal needs a new format number.
"""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from sv_backend.formats.versioned import read_versioned

FORMAT = 1
REDO = "run `sv calibrate` again"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Timings(_Record):
    """Seconds per pass, by token count."""

    tokens: list[PositiveInt] = Field(min_length=1)
    seconds: list[Annotated[float, Field(gt=0)]]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tokens != sorted(set(self.tokens)) or len(self.seconds) != len(self.tokens):
            raise ValueError("each count, in rising order, needs one time")
        return self


class ProfiledModel(_Record):
    role: Literal["target", "draft", "companion"]
    name: str
    fingerprint: str
    timings: Timings
    signals: dict[str, list[float]] = {}  # a helper's own, at each position of `Profile.matched`


class Hardware(_Record):
    """What the timings depend on, besides the models."""

    device: str
    threads: PositiveInt | None = None  # of a CPU
    runtime: str
    dtype: str
    tensor_parallel: PositiveInt = 1


class Profile(_Record):
    format: int = FORMAT
    hardware: Hardware | None  # with None, the timings are not used
    max_batch_size: PositiveInt  # these two bound the passes that were timed
    draft_length: PositiveInt
    acceptance: str
    greedy: bool
    matched: str = Field(pattern="^[01]+$")  # each position's verdict
    models: list[ProfiledModel]  # there may be several companions

    @model_validator(mode="after")
    def _check(self) -> Self:
        lengths = {len(values) for model in self.models for values in model.signals.values()}
        if lengths - {len(self.matched)}:
            raise ValueError("signals and verdicts differ in number")
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        missing = "set profile to a file that `sv calibrate` wrote"
        return read_versioned(cls, path, FORMAT, REDO, missing)
