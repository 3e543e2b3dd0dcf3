"""The fastest rule for leaving early that keeps the agreement with the full model.

A row leaves at the first open exit where its top logit leads by a threshold. The training rows lay
out one rule for each threshold, from strict to loose. The held-out rows test them in that fixed
sequence, and stopping at the first failure needs no correction for their number.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.deferral import CONFIDENCE, binomial_cdf

_THRESHOLDS = np.geomspace(30, 0.01, 800)  # each 1% under the last
_PLANNING_ROWS = 2000
_ROWS_TO_SCALE = 10
# On a model so small that the calls outweigh it, no exit would ever open. Such a model gets its
# exits all the same, with an expected speed-up that counts their whole cost.
_LARGEST_PLANNED_TOLL = 0.03


@dataclass(frozen=True, eq=False)
class Costs:
    """For each exit, as shares of a full pass."""

    depths: Array  # the work that lies before it
    tolls: Array  # what it adds for each row that reaches it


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
    sizes: Array  # [rows]: in proportion to the time of a full pass

    def disagreements(self, rule: Rule) -> int:
        taken = rule.taken(self.margins)
        (early,) = np.nonzero(taken < len(self.margins))
        return int(self.differs[taken[early], early].sum())

    def speed_up(self, rule: Rule, costs: Costs) -> float:
        prices = rule.prices(costs)[rule.taken(self.margins)]
        return 1 / float(np.average(prices, weights=self.sizes))


def logit_scales(rule: Rule, margins: Array, full_margins: Array) -> list[float]:
    """For each exit, the factor that makes it as sure as the full model is of the rows that leave.

    Otherwise an overconfident model's hardest rows, which go all the way, would rank as surer than
    the easy ones, and no one calibration would suit both. It changes no row's exit or answer.
    """
    taken = rule.taken(margins)
    ratios = [full_margins[taken == at] / own[taken == at] for at, own in enumerate(margins)]
    return [float(np.median(each)) if len(each) >= _ROWS_TO_SCALE else 1.0 for each in ratios]


def rows_needed(agreement: float) -> int:
    """The fewest held-out rows that can show this agreement, which they do if all agree."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(agreement))


def choose_rule(planning: Array, held_out: HeldOut, costs: Costs, agreement: float) -> Rule | None:
    """`planning` holds the margins [exits, rows] of other rows. None if no rule can be shown."""
    costs = Costs(costs.depths, np.minimum(costs.tolls, _LARGEST_PLANNED_TOLL))
    passed = []
    for rule in _strict_to_loose(planning[:, :_PLANNING_ROWS], costs):
        chance = binomial_cdf(held_out.disagreements(rule), len(held_out.sizes), 1 - agreement)
        if chance > 1 - CONFIDENCE:
            break
        if (rule.taken(held_out.margins) < len(rule.is_open)).any():
            passed.append(rule)
    # The confidence covers all the rules that passed at once, so any of them may be picked.
    return max(passed, key=lambda rule: held_out.speed_up(rule, costs), default=None)


def _strict_to_loose(margins: Array, costs: Costs) -> Iterator[Rule]:
    """Going back from the deepest, an exit opens if it saves more than it costs."""
    for threshold in _THRESHOLDS.tolist():
        sure = margins >= threshold
        is_open = np.zeros(len(margins), bool)
        prices = np.ones(margins.shape[1])
        for at in reversed(range(len(margins))):
            arriving = ~sure[:at].any(axis=0)
            with_exit = np.where(sure[at], costs.depths[at], prices) + costs.tolls[at]
            if with_exit[arriving].sum() < prices[arriving].sum():
                is_open[at], prices = True, with_exit
        if is_open.any():
            yield Rule(threshold, is_open)
