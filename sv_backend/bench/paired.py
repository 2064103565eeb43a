"""Compares two arms repeat by repeat.

The repeat is the independent unit: it has prompts, seeds and a stretch of time of its own, and both
arms share all three. Slices are not, since those of one request share its acceptance rate.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
from scipy.special import stdtrit

from sv_backend.bench.records import Comparison, Outcome, Ratio, Repeat, Row, Spread, load_name

TOLERANCE = 0.03  # two arms within this share of each other count as equally fast


def spread(values: Sequence[float]) -> Spread | None:
    if not values:
        return None
    return Spread(median=float(np.median(values)), min=min(values), max=max(values))


def half_width(deviation: float, repeats: int) -> float:
    """Of Student's 95% interval for a mean."""
    return float(stdtrit(repeats - 1, 0.975)) * deviation / math.sqrt(repeats)


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio | None:
    """With an interval from the ratios' logarithms, which takes two repeats or more."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=False)]
    if not (extent := spread(ratios)):
        return None
    logs, interval = np.log(ratios), None
    if len(logs) > 1:
        margin = half_width(logs.std(ddof=1), len(logs))
        interval = math.exp(logs.mean() - margin), math.exp(logs.mean() + margin)
    return {**extent, "mean": math.exp(logs.mean()), "interval": interval}


def outcome(speedup: Ratio | None) -> Outcome:
    if not (speedup and speedup["interval"]):
        return "inconclusive"
    low, high = speedup["interval"]
    if low >= 1 - TOLERANCE and high <= 1 + TOLERANCE:
        return "same"
    return "faster" if low > 1 else "slower" if high < 1 else "inconclusive"


def _rates(pairs: list[tuple[int, float]]) -> list[float]:
    """Counts per second. Empty if any repeat lacks its count or its time."""
    return [count / seconds for count, seconds in pairs] if all(map(all, pairs)) else []


def token_rates(repeats: list[Repeat]) -> list[float]:
    return _rates([(repeat["tokens"], repeat["seconds"]) for repeat in repeats])


def decode_rates(repeats: list[Repeat]) -> list[float]:
    return _rates([(repeat["decode_tokens"], repeat["decode_seconds"]) for repeat in repeats])


def _inverse_latencies(repeats: list[Repeat]) -> list[float]:
    return _rates([(1, repeat.get("latency_seconds", 0)) for repeat in repeats])


def against(arm: list[Repeat], baseline: list[Repeat], name: str, open_loop: bool) -> Comparison:
    """`name` is the baseline's. In an open loop, the outcome goes by latency."""
    outputs, baseline_outputs = (
        [checksum for repeat in side for checksum in repeat["outputs"]] for side in (arm, baseline)
    )
    comparison = Comparison(
        baseline=name,
        speedup=ratio(token_rates(arm), token_rates(baseline)),
        decode_speedup=ratio(decode_rates(arm), decode_rates(baseline)),
        same_output=sum(a == b for a, b in zip(outputs, baseline_outputs, strict=False)),
    )
    if open_loop and (latency := ratio(_inverse_latencies(arm), _inverse_latencies(baseline))):
        comparison["latency_speedup"] = latency
    comparison["outcome"] = outcome(deciding_speedup(comparison))
    return comparison


def deciding_speedup(comparison: Comparison) -> Ratio | None:
    """Below saturation, an open loop's tokens per second only reflect its arrival rate."""
    return comparison.get("latency_speedup") or comparison["speedup"]


def compare_rows(row: Row, baseline: Row) -> Comparison:
    """Two arms of one benchmark, at one load."""
    return against(row["repeats"], baseline["repeats"], baseline["arm"], bool(row["rate"]))


def by_load(rows: list[Row]) -> Iterator[list[Row]]:
    return (list(same_load) for _, same_load in groupby(rows, load_name))


def rebase(rows: list[Row], baseline: str) -> list[Row]:
    """One benchmark's rows against another of its arms, at each load where that one ran."""
    result: list[Row] = []
    for group in by_load(rows):
        base = next((row for row in group if row["arm"] == baseline), group[0])
        result += [{**row, **compare_rows(row, base)} for row in group]
    return result
