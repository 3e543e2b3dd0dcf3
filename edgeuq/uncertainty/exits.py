"""One scale of uncertainty and of novelty, for rows that leave the encoder at different exits."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from edgeuq.arrays import Array
from edgeuq.backports import cached_property
from edgeuq.uncertainty.distributions import sigmoid, softmax
from edgeuq.uncertainty.novelty import Clusters, Novelty
from edgeuq.uncertainty.summary import Draws

# The views that early exit adds, each with one entry a row.
EXIT = "exit"  # also a result field: how many blocks the row went through
DISSENT = "dissent"  # how far the student prefers another answer, from 0 to 1; 0 for its own
NOVELTY_AT_EXIT = "novelty at exit"  # [rows, 1]: by the fit of the exit that answered

# The spreads of Gaussian priors on the logs of the factors. All rows share the first, which is
# the calibrator's to fit; it is here so that the others need not stand in for it.
_SHARED_SPREAD, _EXIT_SPREAD, _DISSENT_SPREAD = 3.0, 0.15, 0.3
_LONGEST_STEP, _STEPS = 0.5, 40


def exit_output(block: int, part: str) -> str:
    """The name of an exit's `features`, `mean`, `margin` or `logits`, among its stage's outputs."""
    return f"exit.{block}.{part}"


def dissent(student_logits: Array, logits: Array) -> Array:
    """The student's chance for its best other class, against the class that `logits` answer."""
    answers = logits.argmax(axis=1)[:, None] == np.arange(logits.shape[1])
    return sigmoid(np.where(answers, -np.inf, student_logits).max(axis=1) - student_logits[answers])


@dataclass(frozen=True, kw_only=True, eq=False)
class ExitScales:
    """What a calibration multiplies each row's logits by, before its calibrator reads them."""

    by_exit: Array  # the log of the factor, for each value of `exit` from 0
    by_dissent: float  # what a full dissent adds to that

    def __post_init__(self) -> None:
        if self.by_exit.ndim != 1 or np.abs([*self.by_exit, self.by_dissent]).max() > 50:
            raise ValueError("its scales for the exits are impossible")

    def apply(self, draws: Draws) -> Draws:
        logs = self.by_exit[draws.views[EXIT]] + self.by_dissent * draws.views[DISSENT]
        samples = draws.samples * np.exp(logs, dtype=np.float32)[:, None, None]
        return Draws(samples, draws.noise_free, draws.views, draws.cut, draws)


def fit_exit_scales(
    logits: Array, exits: Array, dissents: Array, truth: Array, deepest: int
) -> ExitScales:
    """The likeliest for these labelled rows, by Fisher scoring. An exit with few stays near 1."""
    design = np.column_stack([np.ones(len(exits)), np.eye(deepest + 1)[exits], dissents])
    precisions = np.array([_SHARED_SPREAD, *[_EXIT_SPREAD] * (deepest + 1), _DISSENT_SPREAD]) ** -2
    logs = np.zeros(len(precisions))
    above_truth = logits - logits[np.arange(len(truth)), truth, None]
    for _ in range(_STEPS):
        scaled = above_truth * np.exp(design @ logs)[:, None]
        probabilities = softmax(scaled)
        means = np.vecdot(probabilities, scaled)
        # A confident mistake bends the loss by more than its variance shows.
        bends = np.vecdot(probabilities, np.square(scaled - means[:, None])) + means.clip(0)
        step = np.linalg.solve(
            design.T @ (design * bends[:, None]) + np.diag(precisions),
            design.T @ means + precisions * logs,
        )
        logs -= step / max(1, np.abs(step).max() / _LONGEST_STEP)
        if np.abs(step).max() < 1e-4:
            break
    return ExitScales(by_exit=logs[1:-1], by_dissent=float(logs[-1]))


@dataclass(frozen=True, kw_only=True, eq=False)
class ExitNovelty(Novelty):
    """A novelty fit for each exit and for the full depth.

    A row is judged by the fit of the exit that answers it, and `ranks` are of those judgements.
    """

    by_exit: dict[str, Novelty]  # by the value of `exit`
    gate: float  # a row that an exit ranks above this takes no exit from there on
    views: dict[str, Clusters] = field(default_factory=dict)
    spreads: Array = field(default_factory=lambda: np.zeros(0))

    @cached_property
    def reads(self) -> dict[str, int]:
        return {NOVELTY_AT_EXIT: 1}

    def distance(self, views: Mapping[str, Array]) -> Array:
        return views[NOVELTY_AT_EXIT][:, 0]
