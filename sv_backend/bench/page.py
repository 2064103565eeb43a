"""The HTML report: one file, with no script and nothing to fetch."""

from base64 import b64encode

from jinja2 import Environment, PackageLoader, StrictUndefined

from sv_backend.bench import plots
from sv_backend.bench.records import Report, load_name
from sv_backend.bench.table import caveat, report_tables
from sv_backend.bench.verdict import verdict
from sv_backend.system.terminal import printable

_PLOTS = {
    "Throughput against load: median and range over the repeats": plots.throughput,
    "Acceptance by S and A; each cell shows its token count": plots.agreement,
    "Reliability of the online estimators": plots.reliability,
    "Verify lengths, over all loads": plots.verify_lengths,
}


def page(reports: list[Report]) -> str:
    drawn = {caption: plot(reports) for caption, plot in _PLOTS.items()}
    figures = {caption: b64encode(svg.encode()).decode() for caption, svg in drawn.items() if svg}
    loader = PackageLoader("sv_backend.bench", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    text = environment.get_template("page.html").render(
        reports=reports,
        figures=figures,
        tables=report_tables,
        caveat=caveat,
        verdict=verdict,
        load_name=load_name,
    )
    return printable(text)
