"""The report's charts of a multi-label model: its reliability, and what a coverage costs."""

from collections.abc import Iterator

from matplotlib.ticker import PercentFormatter

from edgeuq.bench.presentation.charts import (
    DOT,
    FEWEST_IN_A_BIN,
    Chart,
    Key,
    as_svg,
    colour_at,
    new_axes,
    reliability_charts,
)
from edgeuq.bench.presentation.tables import Runs, default_quality, named_qualities

NOTE = (
    "On the dashed line, a label is true as often as the model claims. A dot stands for "
    f"{FEWEST_IN_A_BIN} or more probabilities, and its area grows with their number. "
    "The last chart gives the size of the sets that hold a share of the true labels."
)


def charts(runs: Runs) -> Iterator[Chart]:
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
