"""The benchmark's tables, for the terminal and the HTML report alike."""

from collections.abc import Callable, Iterator
from statistics import mean

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from sv_backend.bench.records import Percentiles, Ratio, Report, Row, Spread, load_name
from sv_backend.bench.verdict import verdict
from sv_backend.system.terminal import printable

Cells = list[list[str]]  # the header first


def _number(value: float | None, form: str, scale: float = 1) -> str:
    return "" if value is None else format(value * scale, form)


def _size(size: int, unit: int) -> str:
    return f"{size / unit:.2f}" if size else ""


def format_rate(spread: Spread | None) -> str:
    return f"{spread['median']:.1f}" if spread else ""


def format_ratio(ratio: Ratio | None) -> str:
    if not ratio:
        return ""
    if not (interval := ratio["interval"]):
        return f"{ratio['mean']:.2f}"
    return "{mean:.2f} [{:.2f}, {:.2f}] ({min:.2f}-{max:.2f})".format(*interval, **ratio)


def _speedup(row: Row, ratio: Ratio | None) -> str:
    return "baseline" if ratio and row["arm"] == row["baseline"] else format_ratio(ratio)


def _latency(seconds: Percentiles | None) -> str:
    return f"{1000 * seconds['p50']:.1f} / {1000 * seconds['p99']:.1f}" if seconds else ""


def _fairness(row: Row) -> str:
    if not (fairness := row["fairness"]):
        return ""
    lowest = mean(length for length, _ in fairness["least_served"])
    return f"{fairness['mean']:.2f} / {lowest:.2f} / {fairness['jain']:.2f}"


_TABLES: dict[str, dict[str, Callable[[Row], str]]] = {
    "Speed. Speed-ups: mean [95% interval] (range)": {
        "Tok/s": lambda row: format_rate(row["tokens_per_second"]),
        "Speed-up": lambda row: _speedup(row, row["speedup"]),
        "Decode tok/s": lambda row: format_rate(row["decode_tokens_per_second"]),
        "Decode speed-up": lambda row: _speedup(row, row["decode_speedup"]),
        "Same output": lambda row: f"{row['same_output']}/{row['requests']}",
    },
    "Latency, in milliseconds": {
        "First token p50 / p99": lambda row: _latency(row["first_token_seconds"]),
        "Inter-token p50 / p99": lambda row: _latency(row["inter_token_seconds"]),
        "Latency speed-up": lambda row: _speedup(row, row.get("latency_speedup")),
        "Prefill per token": lambda row: _number(row["prefill_seconds_per_token"], ".3g", 1000),
        "Slower steps": lambda row: _number(row["slower_steps"], ".0%"),
    },
    "Work": {
        "Tokens per pass": lambda row: _number(row.get("tokens_per_target_pass"), ".2f"),
        "Target rows": lambda row: _number(row["target_tokens_per_token"], ".2f"),
        "Wasted": lambda row: _number(row["target_tokens_wasted"], ".0%"),
        "Draft time": lambda row: _number(row["time_shares"].get("draft"), ".1%"),
        "Companion time": lambda row: _number(row["time_shares"].get("companion"), ".1%"),
        "Other time": lambda row: _number(row["time_shares"].get("other"), ".1%"),
        "γ mean / lowest / Jain": _fairness,
    },
}


def tables(rows: list[Row]) -> Iterator[tuple[str, Cells]]:
    """Titles and cells, without the columns that no arm could measure."""
    keys = [["Load", *map(load_name, rows)], ["Arm", *(row["arm"] for row in rows)]]
    for title, columns in _TABLES.items():
        every = ([name, *map(cell, rows)] for name, cell in columns.items())
        if filled := [column for column in every if any(column[1:])]:
            yield title, list(map(list, zip(*keys, *filled, strict=True)))


def report_tables(report: Report) -> Iterator[tuple[str, Cells]]:
    yield from tables(report["results"])
    if memory := report["memory"]:
        cells = [
            [role, _size(m["weight_bytes"], 2**20), _size(m["cache_bytes_per_token"], 2**10)]
            for role, m in memory.items()
        ]
        yield "Memory", [["Model", "Weights, MiB", "KV cache, KiB per token"], *cells]


def caveat(report: Report) -> str:
    count = report.get("unfinished_loads")
    return f"The run was interrupted with {count} of its loads unfinished." if count else ""


def table(results: list[Row] | Report) -> Group:
    """The tables, then the verdict."""
    parts: list[Text | Table] = []
    found = tables(results) if isinstance(results, list) else report_tables(results)
    for title, (header, *lines) in found:
        part = Table(*header, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
        for column in part.columns:
            column.overflow = "fold"  # a narrow terminal must not cut a figure short
        for line in lines:
            part.add_row(*(Text(printable(cell)) for cell in line))
        parts += [Text(title, "bold"), part]
    if not isinstance(results, list) and (note := caveat(results)):
        parts.append(Text(note))
    paragraphs = verdict(results if isinstance(results, list) else results["results"])
    parts += [Text("Verdict", "bold"), *(Text(printable(text)) for text in paragraphs)]
    return Group(*parts)
