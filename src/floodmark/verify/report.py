"""A result as one HTML page, with no script and nothing to fetch. All text in it is escaped."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from floodmark import __version__
from floodmark.verify import charts, summary
from floodmark.verify.anomalies import MEANINGS, Kind
from floodmark.verify.result import Result


def render(result: Result) -> str:
    environment = Environment(
        loader=PackageLoader("floodmark.verify", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        count="{:,}".format,
        clock=charts.clock,
        span=summary.span,
        milliseconds=summary.milliseconds,
    )
    anomalies = result.findings.anomalies
    page = environment.get_template("report.html.j2").render(
        result=result,
        plan=result.plan,
        facts=result.as_json(),
        headline=summary.headline(result),
        anomalies=anomalies,
        kinds=list(Kind),
        found=[kind for kind in Kind if anomalies.counts[kind]],
        meanings=MEANINGS,
        outages=result.timeline.outages(),
        charts=charts.Charts(result.timeline),
        frame=charts,
        version=__version__,
    )
    return page.encode(errors="backslashreplace").decode()
