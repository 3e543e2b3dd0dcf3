"""What a task makes of a plan's outcomes, and how that is shown."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from edgeuq.arrays import Array
from edgeuq.bench.quality.intervals import Resampled
from edgeuq.bench.results import Quality
from edgeuq.folders import module_for
from edgeuq.tasks import TASKS
from edgeuq.uncertainty.scores import Scores

PerRow = dict[str, Array]  # each [rows]
Reduce = Callable[[Scores, Array], PerRow]  # from scores and the truth


@dataclass(frozen=True)
class Outcomes:
    """How one plan fared on each row."""

    measures: PerRow
    answers: PerRow  # the task's own columns; none without labels


@dataclass(frozen=True)
class Judgement:
    quality: Quality
    # For paired tests: by metric, and by measure where the metric judges one.
    resampled: dict[tuple[str, str | None], Resampled] = field(default_factory=dict)
    wrong: Array | None = None  # [rows], where an answer is either right or wrong


@dataclass(frozen=True)
class MetricTable:
    title: str
    note: str  # may name {coverage}
    metrics: tuple[str, ...]
    on_page_only: tuple[str, ...] = ()  # those for which a terminal has no room


@dataclass(frozen=True, kw_only=True)
class Judge:
    """What a task's `bench.py` offers, as `JUDGE`."""

    reduce: Reduce
    # With the truth, the labels, and whether to add the intervals that take long.
    judge: Callable[[Outcomes, Array, Sequence[str], bool], Judgement]
    titles: Mapping[str, str]  # of its metrics
    predictions: MetricTable
    intervals: MetricTable | None = None  # shown beside the predictions
    sets: MetricTable | None = None  # shown beside the deferral
    covers_with: str  # what a coverage gives
    nll_judges: str  # the purpose that the NLL decides
    calibration_gives: str
    right_share: str = ""  # the metric that counts right answers, where one can be wrong
    wrong_means: str = ""  # a sentence, where that is not plain


def judge_of(task: str) -> Judge:
    judge: Judge = module_for("bench", TASKS[task]).JUDGE
    return judge
