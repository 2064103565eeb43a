"""Forecasts what the draft, and each companion, would do for throughput."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from sv_backend.policies.auto.forecast import Chances, goodputs
from sv_backend.policies.cost.model import Costs, Work

_LOADS = (1, 4, 16, 32, 64, 128, 256)
_SHIFTS = 16  # a forecast samples the record; these many are averaged
PAYS_ABOVE = 1.02  # a smaller gain is within the error of the timings


@dataclass(frozen=True)
class Shape:
    """The traffic, and the settings that bound a step."""

    prompt_tokens: float  # per request
    output_tokens: float
    max_batch_size: int
    draft_length: int
    max_prefill_tokens: int
    max_verify_tokens: int | None

    @property
    def loads(self) -> list[int]:
        return [*(load for load in _LOADS if load < self.max_batch_size), self.max_batch_size]


def forecast(chances: np.ndarray, costs: Costs, shape: Shape) -> list[dict[str, Any]]:
    """At each load, the best depth and its speed-up over the target alone, prompts included.

    Every model in `costs` runs, and drafts are chains.
    """
    chunk = np.array(shape.max_prefill_tokens)
    prefill = {  # seconds per token emitted
        role: float(curve(chunk) / chunk) * shape.prompt_tokens / shape.output_tokens
        for role, curve in costs.curves.items()
    }
    records = [np.roll(chances, shift)[:, None] for shift in range(_SHIFTS)]
    scored, cap, rows = "companion" in costs.curves, shape.max_verify_tokens, []
    for requests in shape.loads:
        load = Work(requests, context=shape.prompt_tokens + shape.output_tokens / 2)
        plain = float(costs.step_seconds(load, 0)[0]) / requests + prefill["target"]
        forecasts = (goodputs(Chances(one, one), costs, load, 1, scored, cap) for one in records)
        rates = np.mean([list(islice(each, shape.draft_length)) for each in forecasts], 0)
        speedup = plain / float(1 / max(rates) + sum(prefill.values()))
        rows.append({"load": requests, "depth": int(np.argmax(rates)) + 1, "speedup": speedup})
    return rows


def gain(scored: list[dict[str, Any]], unscored: list[dict[str, Any]]) -> dict[str, Any]:
    """A companion at its best load, against the better of the draft alone and no speculation."""
    ratio, load = max(
        (ours["speedup"] / max(theirs["speedup"], 1), ours["load"])
        for ours, theirs in zip(scored, unscored, strict=True)
    )
    return {"gain": ratio, "gain_load": load, "pays": ratio > PAYS_ABOVE}


def advice(unscored: list[dict[str, Any]], companions: list[dict[str, Any]]) -> str:
    """`companions` are ranked."""
    loads = [str(row["load"]) for row in unscored if row["speedup"] > PAYS_ABOVE]
    draft = f"pays at load {', '.join(loads)}" if loads else "does not pay at any load"
    sentences = [f"The draft alone {draft}."]
    if companions:
        best = companions[0]
        figure = f"{best['name']}, gives {best['gain']:.2f}x at load {best['gain_load']}"
        sentences.append(
            f"The best companion, {figure}."
            if best["pays"]
            else f"No companion pays: leave it out. The best, {figure}."
        )
    return " ".join(sentences)
