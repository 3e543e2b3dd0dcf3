"""The fastest rule for leaving early that keeps the agreement with the full model.

A row leaves at the first open exit where its top logit leads by a threshold. The tuning rows lay
out one rule for each threshold, from strict to loose. The held-out rows test them in that fixed
sequence, and stopping at the first failure needs no correction for their number.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.support import CONFIDENCE, binomial_cdf

_THRESHOLDS = np.geomspace(10, 0.003, 800)  # each 1% under the last
_MOST_TOLLS = 0.2  # of a full pass: the slowest rows pay for every exit, and gain from none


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

    def disagreements(self, rule: Rule) -> int:
        taken = rule.taken(self.margins)
        (early,) = np.nonzero(taken < len(self.margins))
        return int(self.differs[taken[early], early].sum())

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
        chance = binomial_cdf(held_out.disagreements(rule), len(held_out.sizes), 1 - agreement)
        if chance > 1 - CONFIDENCE:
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
