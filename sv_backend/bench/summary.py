"""From the runs of every arm at one load to a row of figures each."""

import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from sv_backend.bench.paired import against, decode_rates, spread, token_rates
from sv_backend.bench.records import BINS, Fairness, Percentiles, Repeat, Row
from sv_backend.bench.run import Run

_LEAST_SERVED = 5


def summarise(
    arms: Mapping[str, list[Run]],
    labels: list[list[str]],
    concurrency: int | None,
    rate: float | None,
) -> list[Row]:
    """The first arm is the baseline. `labels` names each repeat's requests."""
    repeats = {name: list(map(_repeat, runs)) for name, runs in arms.items()}
    baseline = next(iter(arms))

    def row(name: str, runs: list[Run]) -> Row:
        def total(field: str) -> Any:
            return sum(getattr(run, field) for run in runs)

        def pooled(field: str) -> list[Any]:
            return [item for run in runs for item in getattr(run, field)]

        lengths = sum((run.verify_lengths for run in runs), Counter[int]())
        target_rows = total("target_tokens")
        plain_runs = arms.get("target", []) if name != "target" else []
        prefills = len(pooled("first_token"))  # each is one pass, and emits one token
        return {
            "arm": name,
            "concurrency": concurrency,
            "rate": rate,
            "tokens_per_second": spread(token_rates(repeats[name])),
            "decode_tokens_per_second": spread(decode_rates(repeats[name])),
            **against(repeats[name], repeats[baseline], baseline, open_loop=bool(rate)),
            "requests": len(pooled("outputs")),
            "tokens": total("tokens"),
            "drafted": total("drafted"),
            "verified": total("verified"),
            "accepted": total("accepted"),
            "first_token_seconds": _percentiles(pooled("first_token")),
            "inter_token_seconds": _percentiles(pooled("inter_token")),
            "prefill_seconds_per_token": _divide(total("prefill_seconds"), total("prompt_tokens")),
            "tokens_per_target_pass": _divide(
                total("tokens") - prefills, total("target_passes") - prefills
            ),
            "target_tokens_per_token": _divide(target_rows, total("tokens")) or None,
            "target_tokens_wasted": _divide(total("verified") - total("accepted"), target_rows),
            "slower_steps": _slower_steps(runs, plain_runs),
            "time_shares": _time_shares(runs),
            "fairness": _fairness(runs, labels),
            "verify_lengths": [lengths[n] for n in range(max(lengths, default=-1) + 1)],
            "reliability": _reliability(pooled("predictions")),
            "agreement": _agreement(pooled("agreements")),
            "repeats": repeats[name],
        }

    return [row(name, runs) for name, runs in arms.items()]


def _repeat(run: Run) -> Repeat:
    return Repeat(
        seconds=run.seconds,
        tokens=run.tokens,
        decode_seconds=run.decode_seconds,
        decode_tokens=run.decode_tokens,
        latency_seconds=_divide(sum(run.last_token), len(run.last_token)) or 0.0,
        slices=run.slices,
        outputs=[zlib.crc32(repr(output).encode()) for output in run.outputs],
    )


def _divide(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def _percentiles(seconds: list[float]) -> Percentiles | None:
    if not seconds:
        return None
    p50, p99 = np.percentile(seconds, [50, 99]).tolist()
    return Percentiles(p50=p50, p99=p99)


def _time_shares(runs: list[Run]) -> dict[str, float]:
    """Each model's share of the steps' time, and what is left."""
    busy = sum(run.busy_seconds for run in runs)
    shares = {
        role: sum(run.model_seconds[role] for run in runs) / busy for role in runs[0].model_seconds
    }
    return {**shares, "other": 1 - sum(shares.values())} if shares else {}


def _slower_steps(runs: list[Run], plain_runs: list[Run]) -> float | None:
    """The share of decode steps with fewer tokens per second than plain decoding's median step at
    the same batch size. Sizes outside the range that it met in the same repeat are left out."""
    slower = []
    for run, plain in zip(runs, plain_runs, strict=False):
        if run.decode_steps and plain.decode_steps:
            plain_sizes, _, plain_seconds = np.array(plain.decode_steps).T
            known_sizes = np.unique(plain_sizes)
            medians = [np.median(plain_seconds[plain_sizes == size]) for size in known_sizes]
            sizes, tokens, seconds = np.array(run.decode_steps).T
            usual_seconds = np.interp(sizes, known_sizes, medians, left=np.nan, right=np.nan)
            in_range = np.isfinite(usual_seconds)
            slower += (tokens / seconds < sizes / usual_seconds)[in_range].tolist()
    return _divide(sum(slower), len(slower))


def _fairness(runs: list[Run], labels: list[list[str]]) -> Fairness | None:
    served = sorted(
        (length, names[index])
        for run, names in zip(runs, labels, strict=True)
        for index, length in run.mean_verify_lengths.items()
    )
    lengths = np.array([length for length, _ in served])
    if not lengths.any():
        return None
    jain = float(lengths.mean() ** 2 / (lengths**2).mean())
    return Fairness(mean=float(lengths.mean()), jain=jain, least_served=served[:_LEAST_SERVED])


def fixed_bins(values: np.ndarray, count: int = BINS) -> np.ndarray:
    """Each value's bin, of `count` equal ones from 0 to 1."""
    return np.clip(values * count, 0, count - 1).astype(int)


def _reliability(parts: list[np.ndarray]) -> list[tuple[int, float, float]]:
    matched, predicted = np.concatenate([np.empty((0, 2)), *parts]).T
    bins = fixed_bins(predicted)
    masks = (bins == index for index in np.unique(bins))
    return [(int(m.sum()), float(predicted[m].sum()), float(matched[m].sum())) for m in masks]


def _agreement(parts: list[np.ndarray]) -> list[tuple[int, int, int, float]]:
    tokens = np.concatenate([np.empty((0, 3)), *parts])
    matched, s, a = tokens[np.isfinite(tokens).all(1)].T
    bins = fixed_bins(s) * BINS + fixed_bins(a)  # flat index into the (S, A) grid
    counts, matches = np.bincount(bins), np.bincount(bins, matched)
    return [
        (index // BINS, index % BINS, int(counts[index]), float(matches[index]))
        for index in np.flatnonzero(counts).tolist()
    ]
