"""`sv check`."""

import json
import math
from typing import Any

from sv_backend.cli.options import Json, options
from sv_backend.config import Settings
from sv_backend.errors import SetupError

_SETTINGS = ("engines", "device", "max_batch_size", "kv_cache_tokens")


@options("settings", Settings, "Engine", skip=tuple(Settings.model_fields.keys() - _SETTINGS))
def check(*, as_json: Json = False, settings: dict[str, Any]) -> None:
    """Compare built engines with transformers' stored predictions, and time them."""
    if "engines" not in settings:
        raise SetupError("No engines were given; use --engines FOLDER.")
    chosen = Settings(**settings)

    import numpy as np

    from sv_backend.policies.cost.curves import PassTimer, measure
    from sv_backend.runtimes.comparison import require_matches
    from sv_backend.startup.loading import load_and_compare

    loaded, comparisons = load_and_compare(chosen)
    requests, query = min(chosen.max_batch_size, loaded.blocks), chosen.draft_length + 1
    sizes, report = sorted({1, requests, requests * query}), {}
    for role, comparison in comparisons.items():
        curve = measure(PassTimer(loaded.runtimes[role], requests, query))
        milliseconds = (1000 * curve(np.array(sizes))).tolist()
        report[role] = {
            "role": role,
            "positions": comparison.positions,
            "same_top_token": comparison.same_top_token,
            "error": comparison.error if math.isfinite(comparison.error) else None,
            "tolerance": comparison.candidate.tolerance,
            "matches": comparison.matches,
            "milliseconds_by_tokens": dict(zip(sizes, milliseconds, strict=True)),
        }
    if as_json:
        print(json.dumps({"runtime": chosen.runtime, "models": report}, indent=2))
    else:
        _print(report)
    require_matches(comparisons)


def _print(report: dict[Any, dict[str, Any]]) -> None:
    from rich.console import Console
    from rich.table import Table

    sizes = (f"ms for\n{size} tok" for size in report["target"]["milliseconds_by_tokens"])
    headings = "model", "same top\ntoken", "error\n(nats)", "allowed", "verdict", *sizes
    table = Table(*headings, box=None)
    for role, row in report.items():
        table.add_row(
            role,
            f"{row['same_top_token']}/{row['positions']}",
            "NaN" if row["error"] is None else f"{row['error']:.2g}",
            str(row["tolerance"]),
            "ok" if row["matches"] else "MISMATCH",
            *(f"{value:.1f}" for value in row["milliseconds_by_tokens"].values()),
        )
    Console().print(table)
