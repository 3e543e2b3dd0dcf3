"""The report's charts of a classifier: how often it is right, against how sure it is."""

from collections.abc import Iterator

from edgeuq.bench.presentation.charts import Chart, reliability_charts
from edgeuq.bench.presentation.tables import Runs

NOTE = (
    "On the dashed line, a model is right as often as it claims; below it, it is overconfident. "
    "A dot's area grows with its rows."
)


def charts(runs: Runs) -> Iterator[Chart]:
    return reliability_charts(runs, "confidence", "accuracy")
