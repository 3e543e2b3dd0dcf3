"""The report's charts of each task's predictions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from matplotlib.ticker import PercentFormatter

from edgeuq.bench.charts import (
    DOT,
    FEWEST_IN_A_BIN,
    INK,
    Chart,
    Key,
    as_svg,
    colour_at,
    new_axes,
    reliability_charts,
)
from edgeuq.bench.results import Point
from edgeuq.bench.tables import Runs, default_quality, named_qualities
from edgeuq.tasks import per_task

_CLASSIFICATION_NOTE = (
    "On the dashed line, a model is right as often as it claims; below it, it is overconfident. "
    f"A dot stands for {FEWEST_IN_A_BIN} or more rows of similar confidence, and its area grows "
    "with their number."
)

_MULTI_LABEL_NOTE = (
    "On the dashed line, a label is true as often as the model claims. A dot stands for "
    f"{FEWEST_IN_A_BIN} or more probabilities, and its area grows with their number. "
    "The last chart gives the size of the sets that hold a share of the true labels."
)

_REGRESSION_NOTE = (
    "The band is where a method expects 90% of its errors, whatever the coverage asked for. If it "
    "knows which rows are hard, the band widens to the right and the dots follow its edges. Dots "
    "well outside the band mean that it is overconfident."
)
_BAND = "#a9d3ee"


def _of_classification(runs: Runs) -> Iterator[Chart]:
    return reliability_charts(runs, "confidence", "accuracy")


def _of_multi_label(runs: Runs) -> Iterator[Chart]:
    yield from reliability_charts(runs, "a label's probability", "how often it is true")
    axes, legend = new_axes("share of a row's true labels in its set", "mean set size"), []
    for at, (name, quality) in enumerate(named_qualities(runs, default_quality)):
        if points := quality.curves.get("set_size"):
            x, y = [point.x for point in points], [point.y for point in points]
            axes.plot(x, y, color=colour_at(at), linewidth=1.1 if at else 3)  # they often coincide
            legend.append(Key(colour_at(at), DOT, name))
    if legend:
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        yield Chart("Set size against coverage", as_svg(axes), legend)


def _of_regression(runs: Runs) -> Iterator[Chart]:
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


class TaskCharts(NamedTuple):
    note: str
    draw: Callable[[Runs], Iterator[Chart]]


CHARTS = per_task(
    classification=TaskCharts(_CLASSIFICATION_NOTE, _of_classification),
    multi_label=TaskCharts(_MULTI_LABEL_NOTE, _of_multi_label),
    regression=TaskCharts(_REGRESSION_NOTE, _of_regression),
)
