"""The report's charts of a classifier: how often it is right, against how sure it is."""

from collections.abc import Iterator

from edgeuq.bench.presentation.charts import FEWEST_IN_A_BIN, Chart, reliability_charts
from edgeuq.bench.presentation.tables import Runs

NOTE = (
    "On the dashed line, a model is right as often as it claims; below it, it is overconfident. "
    f"A dot stands for {FEWEST_IN_A_BIN} or more rows of similar confidence, and its area grows "
    "with their number."
)


def charts(runs: Runs) -> Iterator[Chart]:
    return reliability_charts(runs, "confidence", "accuracy")
