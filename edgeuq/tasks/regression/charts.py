"""The report's charts of a regression: the intervals that it claims, and the errors found."""

from collections.abc import Iterator, Mapping, Sequence

from matplotlib.ticker import PercentFormatter

from edgeuq.bench.presentation.charts import DOT, INK, Chart, Key, as_svg, colour_at, new_axes
from edgeuq.bench.presentation.tables import Runs, default_quality, named_qualities
from edgeuq.bench.results import Point

NOTE = (
    "The band is where a method expects 90% of its errors, whatever the coverage asked for. If it "
    "knows which rows are hard, the band widens to the right and the dots follow its edges. Dots "
    "well outside the band mean that it is overconfident."
)
_BAND = "#a9d3ee"


def charts(runs: Runs) -> Iterator[Chart]:
    judged = [(t, q) for t, q in named_qualities(runs, default_quality) if "error_low" in q.curves]
    heights = [abs(p.y) for _, q in judged for points in q.curves.values() for p in points]
    for title, quality in judged:
        yield _intervals(title, quality.curves, 1.1 * max(heights) or 1.0)


def _intervals(title: str, curves: Mapping[str, Sequence[Point]], top: float) -> Chart:
    axes = new_axes("rows, narrowest interval first", "target less prediction")
    x = [point.x for point in curves["error_low"]]
    y = {name: [point.y for point in points] for name, points in curves.items()}
    edges = [step / len(x) for step in range(len(x) + 1)]
    axes.stairs(y["claimed_high"], edges, baseline=y["claimed_low"], fill=True, color=_BAND)
    axes.axhline(0, color=INK, linewidth=0.8, linestyle="--")
    axes.plot(x, y["error_low"], "o", x, y["error_high"], "o", color=colour_at(1), markersize=4)
    axes.set(xlim=(0, 1), ylim=(-top, top))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    legend = [
        Key(_BAND, "\N{BLACK SQUARE}", "predicted 90% interval"),
        Key(colour_at(1), DOT, "5th and 95th percentile of the errors"),
    ]
    return Chart(title, as_svg(axes), legend)
