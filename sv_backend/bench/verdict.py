"""Says in words what a benchmark's intervals show, and what they leave open."""

import math
from collections import defaultdict

from sv_backend.bench.paired import (
    TOLERANCE,
    by_load,
    compare_rows,
    deciding_speedup,
    half_width,
    outcome,
)
from sv_backend.bench.records import Outcome, Ratio, Row

_PHRASES: dict[Outcome, str] = {
    "faster": "Faster than {}",
    "slower": "Slower than {}",
    "same": f"Within {TOLERANCE:.0%} of {{}}",
    "inconclusive": "Against {}, inconclusive",
}
_REPEAT_COUNTS = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96)  # that a verdict may suggest
_SCOPE = (
    "The 95% intervals cover timing noise and the draw of prompts from this set. They do not cover "
    "other prompts, or another start of the engine."
)


def verdict(rows: list[Row]) -> list[str]:
    """A paragraph for each load, then one on what the intervals cover."""
    compared = [group for group in by_load(rows) if len(group) > 1]
    if not compared:
        return ["Only one arm ran, so there is nothing to compare."]
    return [*map(_at_one_load, compared), _SCOPE]


def _at_one_load(rows: list[Row]) -> str:
    first = rows[0]
    load = (
        f"{first['rate']:g} requests/s" if first["rate"] else f"concurrency {first['concurrency']}"
    )
    measure = "mean latency" if "latency_speedup" in first else "tokens/s"
    sentences = [f"At {load}, by {measure}."]

    arms: dict[Outcome, list[str]] = defaultdict(list)
    for row in rows:
        if row["arm"] != row["baseline"]:
            speedup = deciding_speedup(row)
            arms[outcome(speedup)].append(row["arm"] + _figures(speedup, len(row["repeats"])))
    for kind, phrase in _PHRASES.items():
        if kind in arms:
            sentences.append(f"{phrase.format(first['baseline'])}: {', '.join(arms[kind])}.")
    if len(rows) > 2:
        sentences.append(_fastest(rows))
    return " ".join(sentences)


def _figures(speedup: Ratio | None, repeats: int) -> str:
    if not speedup:
        return " (no tokens)"
    if not speedup["interval"]:
        return f" ({speedup['mean']:.2f}x, but one repeat gives no interval)"
    low, high = speedup["interval"]
    advice = ""
    if outcome(speedup) == "inconclusive" and (count := _repeats_to_decide(low, high, repeats)):
        advice = f"; try {count} repeats"
    return f" ({low:.3f}x to {high:.3f}x{advice})"


def _repeats_to_decide(low: float, high: float, repeats: int) -> int | None:
    """After which the interval would exclude 1 or lie within the tolerance, if the mean and the
    scatter stayed as they are."""
    if low <= 0 or repeats < 2:
        return None
    distance = abs(math.log(low * high)) / 2  # of the mean from 1
    deviation = math.log(high / low) / 2 / half_width(1, repeats)
    wanted = max(distance, math.log(1 + TOLERANCE) - distance)
    enough = (n for n in _REPEAT_COUNTS if n > repeats and half_width(deviation, n) < wanted)
    return next(enough, None)


def _fastest(rows: list[Row]) -> str:
    """The arm with the best mean, against each of the others in their own paired comparison."""

    def mean(row: Row) -> float:
        speedup = deciding_speedup(row)
        return speedup["mean"] if speedup else 0

    best = max(rows, key=mean)
    outcomes = {row["arm"]: compare_rows(best, row)["outcome"] for row in rows if row is not best}
    level = [arm for arm, kind in outcomes.items() if kind == "same"]
    if undecided := [arm for arm, kind in outcomes.items() if kind == "inconclusive"]:
        return f"Fastest: inconclusive among {', '.join([best['arm'], *level, *undecided])}."
    ties = f", with {', '.join(level)} within {TOLERANCE:.0%} of it" if level else ""
    return f"Fastest: {best['arm']}{ties}."
