"""The benchmark's plots, as SVG."""

import io
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sv_backend.bench.records import BINS, Report, Row, Spread
from sv_backend.system.terminal import printable

_RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # a model's name may hold dollar signs
    "svg.hashsalt": "sv",  # the same figures give the same file
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "font.size": 9,
}
_MARKERS = "os^vDPX"

Plot = Callable[[list[Report]], str | None]


def _svg(draw: Callable[[Figure, list[Report]], None]) -> Plot:
    """None if the reports hold nothing to draw."""

    @wraps(draw)
    def plot(reports: list[Report]) -> str | None:
        with rc_context(_RC_PARAMS):
            figure, text = Figure((5, 3.8), layout="constrained"), io.StringIO()
            draw(figure, reports)
            if not figure.axes:
                return None
            figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
        return text.getvalue()

    return plot


def _by_arm(reports: list[Report]) -> dict[str, list[Row]]:
    rows = defaultdict(list)
    for report in reports:
        for row in report["results"]:
            rows[row["arm"]].append(row)
    return rows


def _style(reports: list[Report], arm: str) -> dict[str, Any]:
    """An arm looks the same in every plot."""
    index = list(_by_arm(reports)).index(arm)
    marker = _MARKERS[index % len(_MARKERS)]
    return {"color": f"C{index % 10}", "marker": marker, "label": printable(arm)}


@_svg
def throughput(figure: Figure, reports: list[Report]) -> None:
    """A panel per set-up, overall and in decode. Where runs repeat a point, the last one shows."""
    panels: dict[tuple[str, str], dict[str, dict[float, Spread]]] = defaultdict(dict)
    several = len({(report["subject"], report["machine"]) for report in reports}) > 1
    for report in reports:
        setup = f"temperature {report['sampling'].get('temperature')}"
        setup += f"\n{report['subject']}\n{report['machine']}" if several else ""
        for row in report["results"]:
            axis = "Requests per second" if row["rate"] else "Concurrent requests"
            kinds = {"Overall": row["tokens_per_second"], "Decode": row["decode_tokens_per_second"]}
            for kind, rate in kinds.items():
                if rate and (load := row["rate"] or row["concurrency"]):
                    title = printable(f"{kind}, {setup}")  # XML allows no control codes
                    panels[title, axis].setdefault(row["arm"], {})[load] = rate

    if not panels:
        return
    columns, lines, legend = min(len(panels), 2), (len(panels) + 1) // 2, {}
    figure.set_size_inches(4.5 * columns + 1.3, 3.6 * lines)
    for number, ((title, axis), arms) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, number)
        for arm, points in arms.items():
            loads = sorted(points)
            medians, low, high = np.array(
                [(points[n]["median"], points[n]["min"], points[n]["max"]) for n in loads]
            ).T
            style = _style(reports, arm)
            [legend[arm]] = axes.plot(loads, medians, markersize=4, **style)
            axes.vlines(loads, low, high, color=style["color"], alpha=0.4)
        ticks = sorted({load for points in arms.values() for load in points})
        axes.set(xscale="log", ylim=0, title=title, xlabel=axis, ylabel="Tokens per second")
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
        axes.grid(alpha=0.2)
    figure.legend(handles=legend.values(), loc="outside right upper")


@_svg
def agreement(figure: Figure, reports: list[Report]) -> None:
    counts, hits = np.zeros((2, BINS, BINS))
    for row in (row for report in reports for row in report["results"]):
        for s, a, count, matched in row["agreement"]:
            counts[a, s] += count
            hits[a, s] += matched
    if counts.any():
        axes, shares = figure.add_subplot(), np.ma.divide(hits, counts)
        edges = np.linspace(0, 1, BINS + 1)
        mesh = axes.pcolormesh(edges, edges, shares, vmin=0, vmax=1)
        for a, s in np.argwhere(counts):
            x, y = (s + 0.5) / BINS, (a + 0.5) / BINS
            color = "black" if shares[a, s] > 0.6 else "white"
            axes.text(x, y, f"{counts[a, s]:.0f}", ha="center", va="center", size=6, color=color)
        axes.set(xlabel="S", ylabel="A")
        figure.colorbar(mesh, label="Share accepted")


@_svg
def reliability(figure: Figure, reports: list[Report]) -> None:
    for arm, rows in _by_arm(reports).items():
        sums = np.zeros((BINS, 3))
        for count, predicted, hits in (entry for row in rows for entry in row["reliability"]):
            sums[min(int(predicted / count * BINS), BINS - 1)] += count, predicted, hits
        if sums.any():
            counts, *totals = sums[sums[:, 0] > 0].T
            figure.gca().plot(*(totals / counts), markersize=4, **_style(reports, arm))
    for axes in figure.axes:
        axes.plot([0, 1], [0, 1], ":", color="grey")
        axes.set(xlabel="Predicted acceptance", ylabel="Share accepted")
        figure.legend(loc="outside right upper")


@_svg
def verify_lengths(figure: Figure, reports: list[Report]) -> None:
    """Of the arms that choose a length, or else of all that draft."""
    drafting = {}
    for arm, rows in _by_arm(reports).items():
        pairs = [pair for row in rows for pair in enumerate(row["verify_lengths"])]
        if pairs:
            lengths, drafts = np.array(pairs).T
            drafting[arm] = np.bincount(lengths, drafts)
    arms = {arm: n for arm, n in drafting.items() if arm.partition(":")[0] != "sd"} or drafting
    for index, (arm, counts) in enumerate(arms.items()):
        lefts, width = np.arange(len(counts)) - 0.4, 0.8 / len(arms)
        style = _style(reports, arm)
        del style["marker"]
        figure.gca().bar(lefts + index * width, counts / counts.sum(), width, align="edge", **style)
    for axes in figure.axes:
        axes.set(xlabel="γ, draft tokens verified", ylabel="Share of drafts")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.legend(loc="outside right upper")
