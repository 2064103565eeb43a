"""The benchmark's terminal table."""

from typing import Any

from rich import box
from rich.table import Table


def table(rows: list[dict[str, Any]]) -> Table:
    result = Table(
        *("Load", "Arm", "Tok/s", "Speed-up", "Decode tok/s", "Decode speed-up"),
        *("Target tok per tok", "Outside models", "Same output"),
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        pad_edge=False,
        caption=f"Medians (min-max) over the repeats. Compared with: {rows[0]['arm']}.",
    )
    for row in rows:
        result.add_row(
            str(row["concurrency"]),
            row["arm"],
            f"{row['tokens_per_second']['median']:.1f}",
            _ratio(row["speedup"]),
            f"{row['decode_tokens_per_second']['median']:.1f}",
            _ratio(row["decode_speedup"]),
            f"{row['target_tokens_per_token']:.2f}",
            f"{row['time_shares']['other']:.1%}",
            f"{row['same_output']}/{row['requests']}",
        )
    return result


def _ratio(spread: dict[str, float]) -> str:
    return "{median:.2f} ({min:.2f}-{max:.2f})".format(**spread)
