"""The calibration report in a terminal."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from sv_backend.system.terminal import printable

_LABELS = {
    "draft": "draft signals",
    "s": "S alone",
    "s_a_5": "(S, A), 5x5",
    "s_a_10": "(S, A), 10x10",
    "s_a_20": "(S, A), 20x20",
    "s_a": "(S, A), adaptive",
    "all": "all signals",
}


def show(report: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)  # models' names stay text
    console.print(
        "{positions} positions of {requests} requests. The target accepts {acceptance_rate:.1%} "
        "of draft tokens, which leaves {entropy_bits:.3f} bits to predict.".format(**report)
    )
    console.print(_estimators(report))
    console.print(_forecasts(report))
    if report["companions"]:
        console.print(_companions(report["companions"]))
    console.print(printable(report["advice"]))


def _table(title: str, *headings: str) -> Table:
    table = Table(title=title, box=box.SIMPLE_HEAD, title_justify="left", pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def _estimators(report: dict[str, Any]) -> Table:
    table = _table(
        "On held-out requests" + (", with companion 1" if report["companions"] else ""),
        *("Estimator", "Gain, bits", "Removed (95% interval)", "AUC", "Calib. error"),
    )
    for name, row in report["estimators"].items():
        table.add_row(
            _LABELS[name],
            f"{row['information_gain_bits']:.3f}",
            "{:.1%} ({:.0%} to {:.0%})".format(row["uncertainty_removed"], *row["interval"]),
            "-" if row["auc"] is None else f"{row['auc']:.3f}",
            f"{row['calibration_error']:.3f}",
        )
    return table


def _forecasts(report: dict[str, Any]) -> Table:
    arms = {"Draft alone": report["forecast"]}
    arms |= {f"Companion {n}": row["forecast"] for n, row in enumerate(report["companions"], 1)}
    table = _table("Forecast speed-up (depth)", "Load", *arms)
    for rows in zip(*arms.values(), strict=True):
        cells = ("{speedup:.2f} ({depth})".format(**row) for row in rows)
        table.add_row(str(rows[0]["load"]), *cells)
    return table


def _companions(rows: list[dict[str, Any]]) -> Table:
    table = _table("Companions", "", "Name", "Gain", "(S, A)", "All", "Weights", "Cache")
    for rank, row in enumerate(rows, 1):
        removed = (row["estimators"][name]["uncertainty_removed"] for name in ("s_a", "all"))
        shares = *removed, row["weights_share"], row["cache_share"]
        cells = ("-" if share is None else f"{share:.1%}" for share in shares)
        table.add_row(str(rank), printable(row["name"]), f"{row['gain']:.2f}x", *cells)
    return table
