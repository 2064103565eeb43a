"""A benchmark's results, as they are saved. Older files lack the keys that are `NotRequired`."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field, PositiveInt, TypeAdapter, ValidationError
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from sv_backend.errors import SetupError
from sv_backend.system.files import write_atomically

BINS = 10  # equal parts of a probability
_Bin = Annotated[int, Field(ge=0, lt=BINS)]
Outcome = Literal["faster", "slower", "same", "inconclusive"]


class Spread(TypedDict):
    median: float
    min: float
    max: float


class Ratio(Spread):
    mean: float  # geometric
    interval: tuple[float, float] | None  # 95%, for the mean


class Percentiles(TypedDict):
    p50: float
    p99: float


class Repeat(TypedDict):
    seconds: float
    tokens: int
    decode_seconds: float
    decode_tokens: int
    latency_seconds: NotRequired[float]  # from arrival to last token: the mean over the requests
    slices: NotRequired[int]  # 1 if the run was never paused
    outputs: list[int]  # a checksum of each


class Fairness(TypedDict):
    """Of the requests' mean verify lengths."""

    mean: float
    jain: float
    least_served: list[tuple[float, str]]


class Comparison(TypedDict):
    baseline: str
    speedup: Ratio | None
    decode_speedup: Ratio | None
    latency_speedup: NotRequired[Ratio]  # only at a rate of arrivals
    same_output: int
    outcome: NotRequired[Outcome]


class Row(Comparison):
    arm: str
    concurrency: int | None
    rate: float | None
    repeats: list[Repeat]
    requests: int
    tokens: int
    drafted: int
    verified: int
    accepted: int
    tokens_per_second: Spread | None
    decode_tokens_per_second: Spread | None
    first_token_seconds: Percentiles | None
    inter_token_seconds: Percentiles | None
    prefill_seconds_per_token: float | None
    tokens_per_target_pass: NotRequired[float | None]  # per request, in decode
    target_tokens_per_token: float | None
    target_tokens_wasted: float | None
    slower_steps: float | None
    time_shares: dict[str, float]
    fairness: Fairness | None
    verify_lengths: list[int]  # drafts, by tokens verified
    # Per bin of predicted acceptance: tokens, the sum of their predictions, how many matched.
    reliability: list[tuple[PositiveInt, float, float]]
    agreement: list[tuple[_Bin, _Bin, int, float]]  # S's bin, A's bin, tokens, how many matched


class Memory(TypedDict):
    weight_bytes: int
    cache_bytes_per_token: int


class Report(TypedDict):
    version: Literal[1]
    subject: str  # the models, or the server
    machine: str
    prompts: str
    settings: dict[str, Any]
    sampling: dict[str, Any]
    memory: dict[str, Memory]
    results: Annotated[list[Row], Field(min_length=1)]
    verdict: NotRequired[list[str]]  # paragraphs
    unfinished_loads: NotRequired[PositiveInt]  # only in what an interrupted run has left


def load_name(row: Row) -> str:
    return f"{row['rate']:g}/s" if row["rate"] else str(row["concurrency"])


def write_report(path: Path, report: Report) -> None:
    write_atomically(path, json.dumps(report) + "\n")


def read_report(path: Path) -> Report:
    try:
        return TypeAdapter(Report).validate_json(path.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read {path} ({error.strerror}); check the path.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "the file"
        raise SetupError(
            f"{path} is not a report that this version reads ({where}: {fault['msg']}); "
            "make it again with `sv bench --json`."
        ) from None
