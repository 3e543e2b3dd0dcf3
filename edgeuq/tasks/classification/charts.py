"""The report's charts of a classifier: how often it is right, against how sure it is."""

from collections.abc import Iterator, Mapping, Sequence

from edgeuq.bench.presentation.charts import DOT, INK, Chart, Key, as_svg, colour_at, new_axes
from edgeuq.bench.presentation.tables import Runs, qualities
from edgeuq.bench.results import Point

NOTE = (
    "On the dashed line, a model is right as often as it claims; below it, it is overconfident. "
    "A dot's area grows with its rows."
)


def charts(runs: Runs) -> Iterator[Chart]:
    for title, run in runs.items():
        for method in run.methods:
            curves = {
                f"{name}: ECE {quality.metrics['ece'].value:.3f}": points
                for name, quality in qualities(method).items()
                if (points := quality.curves.get("reliability")) and "ece" in quality.metrics
            }
            if curves:
                yield _reliability(f"{title}: {method.name}", curves)


def _reliability(title: str, curves: Mapping[str, Sequence[Point]]) -> Chart:
    axes = new_axes("confidence", "accuracy")
    start = min(0.5, *(point.x for points in curves.values() for point in points)) - 0.02
    axes.plot([0, 1], [0, 1], color=INK, linewidth=0.8, linestyle="--")
    legend = []
    for at, (name, points) in enumerate(curves.items()):
        colour = colour_at(len(curves) - 1 - at)
        x, y = [point.x for point in points], [point.y for point in points]
        total = sum(point.rows for point in points)
        areas = [6 + 300 * point.rows / max(total, 1) for point in points]
        axes.plot(x, y, color=colour, linewidth=1, alpha=0.5)
        axes.scatter(x, y, areas, color=colour, alpha=0.8, linewidths=0, clip_on=False)
        legend.append(Key(colour, DOT, name))
    axes.set(xlim=(start, 1.02), ylim=(-0.02, 1.04))
    return Chart(title, as_svg(axes), legend)
