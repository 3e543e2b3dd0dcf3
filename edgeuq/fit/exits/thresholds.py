"""The fastest rule for leaving early that keeps an agreement, and what that buys and costs.

A row leaves at the first open exit where its top logit leads by a threshold. The tuning rows lay
out one rule for each threshold, from strict to loose. The held-out rows test them in that fixed
sequence, and stopping at the first failure needs no correction for their number.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Manifest
from edgeuq.calibration.method import MethodFit
from edgeuq.errors import OptionError, holding_warnings
from edgeuq.tasks import OUTPUT_KINDS
from edgeuq.uncertainty.evidence import CONFIDENCE, Groups, Tally
from edgeuq.uncertainty.exits import EXIT
from edgeuq.uncertainty.groups import HoldOut
from edgeuq.uncertainty.metrics import auroc
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.summary import Draws

_THRESHOLDS = np.geomspace(10, 0.003, 800)  # each 1% under the last
_MOST_TOLLS = 0.2  # of a full pass: the slowest rows pay for every exit, and gain from none

MAX_ERROR = 0.05
_MEASURE = "least_confidence"
_HALVES = HoldOut("exits.trade", 0.5)


@dataclass(frozen=True, eq=False)
class Costs:
    """For each exit, as shares of a full pass."""

    depths: Array  # the work that lies before it
    tolls: Array  # what it adds for each row that reaches it
    by_size: float = 1.0  # the share of a pass's time that grows with the row


@dataclass(frozen=True, eq=False)
class Rule:
    threshold: float
    is_open: Array  # [exits], bool

    def taken(self, margins: Array) -> Array:
        """From [exits, rows] to each row's exit. One past the last stands for the full depth."""
        leaves = (margins >= self.threshold) & self.is_open[:, None]
        first: Array = np.vstack([leaves, np.ones(margins.shape[1], bool)]).argmax(axis=0)
        return first

    def prices(self, costs: Costs) -> Array:
        """The cost of a row that leaves at each exit, and then of one that never does."""
        tolls = np.cumsum(costs.tolls * self.is_open)
        return np.append(costs.depths + tolls, 1 + tolls[-1])


@dataclass(frozen=True, eq=False)
class HeldOut:
    """What every exit would answer for rows that trained and chose nothing."""

    margins: Array  # [exits, rows]
    differs: Array  # [exits, rows], bool: from the full model's answer
    sizes: Array  # [rows]: their tokens, or 1
    groups: Groups = None

    def disagreements(self, rule: Rule) -> Tally:
        differs = np.vstack([self.differs, np.zeros(len(self.sizes), bool)])
        return Tally.of(differs[rule.taken(self.margins), np.arange(len(self.sizes))], self.groups)

    def times(self, rule: Rule, costs: Costs) -> tuple[Array, Array]:
        """Each row's time under the rule, and without exits."""
        full = 1 + costs.by_size * (self.sizes / self.sizes.mean() - 1)
        return full * rule.prices(costs)[rule.taken(self.margins)], full

    def speed_up(self, rule: Rule, costs: Costs) -> float:
        early, full = self.times(rule, costs)
        return float(full.sum() / early.sum())


def rows_needed(agreement: float) -> int:
    """The fewest held-out rows that can show this agreement, which they do if all agree."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(agreement))


def choose_rule(
    rules: Sequence[Rule], held_out: HeldOut, costs: Costs, agreement: float
) -> Rule | None:
    """The fastest that passes, of rules that other rows laid out. None if none does."""
    passed = []
    for rule in rules:
        if not held_out.disagreements(rule).shows(1 - agreement):
            break
        if (rule.taken(held_out.margins) < len(rule.is_open)).any():
            passed.append(rule)
    # The confidence covers all the rules that passed at once, so any of them may be picked.
    return max(passed, key=lambda rule: held_out.speed_up(rule, costs), default=None)


def strict_to_loose(margins: Array, costs: Costs) -> Iterator[Rule]:
    """For each threshold, the exits that pay for themselves on rows with these margins.

    They are found from the last threshold's, by one small change at a time.
    """
    is_open, sure_before = np.zeros(len(margins), bool), 0
    for threshold in _THRESHOLDS.tolist():
        # With no more rows sure than before, the same exits pay.
        sure = int(np.count_nonzero(margins >= threshold))
        while sure > sure_before:
            rules = [Rule(threshold, each) for each in (is_open, *_changes(is_open, costs))]
            best = min(rules, key=lambda rule: float(rule.prices(costs)[rule.taken(margins)].sum()))
            if best is rules[0]:
                sure_before = sure
            is_open = best.is_open
        if is_open.any():
            yield Rule(threshold, is_open)


def _changes(is_open: Array, costs: Costs) -> list[Array]:
    """With one exit opened, closed or moved, where the tolls allow it. A lone exit always may."""
    flips = np.eye(len(is_open), dtype=bool)
    moves = [one | other for one in flips[is_open] for other in flips[~is_open]]
    changed = is_open ^ np.array([*flips, *moves])
    return [each for each in changed if each.sum() < 2 or costs.tolls @ each <= _MOST_TOLLS]


@dataclass(frozen=True, kw_only=True)
class Trade:
    """One choice of `agreement`. Its last three figures need labels on the held-out rows."""

    agreement: float | None  # None stands for the full model
    held_out_agreement: float = 1.0
    speed_up: float = 1.0  # of one row, on average
    p95_ratio: float = 1.0  # of one row's time, to that without exits
    error_auroc: float | None = None  # of the raw least confidence
    # These two are calibrated on each half of the rows, and judged on the other.
    ece: float | None = None
    accepted: float | None = None  # the share of the rows, at a `max_error` of 0.05


def with_uncertainty(trade: Trade, manifest: Manifest, draws: Draws, truth: Array | None) -> Trade:
    """Adds the last three figures, from the draws of `softmax`."""
    if truth is None or len(truth) < 2:
        return trade
    head, task, labels = manifest.heads["softmax"], manifest.task, np.array(manifest.labels)
    kind, depth = OUTPUT_KINDS[head.output.kind], manifest.full_depth * (EXIT in draws.views)
    raw = kind(draws, head.output, labels)
    finds_errors = auroc(getattr(raw, _MEASURE), raw.mistakes(truth))
    halves, outcomes, accepted = _HALVES.split(len(truth)), [], 0
    for own, other in (halves, halves[::-1]):
        fit = MethodFit(Sampling(), head, truth[own], manifest.labels, full_depth=depth)
        with holding_warnings():
            fit.gather(slice(0, len(own)), draws.take(own))
            fit.tune()
            fit.judge(slice(0, len(own)), draws.take(own))
        calibration, summary = fit.finish()[0], fit.calibrated(draws.take(other))
        outcomes.append(task.outcomes(summary, truth[other]))
        with suppress(OptionError):  # where the limit cannot be shown, no row is accepted
            threshold = calibration.deferral_threshold(_MEASURE, MAX_ERROR)
            accepted += int(np.count_nonzero(getattr(summary, _MEASURE) <= threshold))
    joined = {name: np.concatenate([each[name] for each in outcomes]) for name in outcomes[0]}
    return replace(
        trade,
        error_auroc=None if math.isnan(finds_errors) else finds_errors,
        ece=task.figures(joined, ())["ECE"],
        accepted=accepted / len(truth),
    )
