"""Putting the answers of all exits on the full model's scale, without labels."""

from typing import TYPE_CHECKING

import numpy as np

from edgeuq.arrays import Array
from edgeuq.fit.exits.threshold import Rule
from edgeuq.uncertainty.distributions import sigmoid
from edgeuq.uncertainty.exits import DISSENT, EXIT, dissent
from edgeuq.uncertainty.summary import Draws

if TYPE_CHECKING:
    from edgeuq.fit.exits.teaching import Study

DISSENT_WEIGHT = 0.35
_SOFT_LEAD = 2.5  # what the full model's median lead is softened to
_FEWEST_ROWS, _HALVINGS = 20, 40


def logit_scales(taken: Array, exit_logits: Array, full_logits: Array) -> Array:
    """For each exit, the factor that makes it as sure as the full model is of the rows that leave.

    Both are compared as softened probabilities of the exit's answer. Unsoftened, the few rows
    that the full model answers otherwise would decide alone; by their median, not at all.
    """
    temperature = max(np.median(_lead(full_logits, full_logits.argmax(axis=1))) / _SOFT_LEAD, 1e-6)
    scales = []
    for at, logits in enumerate(exit_logits):
        answers = logits.argmax(axis=1)
        own, target = _lead(logits, answers), sigmoid(_lead(full_logits, answers) / temperature)
        rows = np.flatnonzero(taken == at)
        if len(rows) < _FEWEST_ROWS:
            rows = own.argsort()[-_FEWEST_ROWS:]
        low, high = 0.01, 100.0
        for _ in range(_HALVINGS):  # toward where the cross-entropy has no slope
            slope = np.sqrt(low * high)
            is_too_sure = own[rows] @ (sigmoid(slope * own[rows]) - target[rows]) > 0
            low, high = (low, slope) if is_too_sure else (slope, high)
        scales.append(low * temperature)
    return np.array(scales)


def _lead(logits: Array, classes: Array) -> Array:
    """How far each row's class lies above the best of the others."""
    is_own = classes[:, None] == np.arange(logits.shape[1])
    leads: Array = logits[is_own].astype(np.float64) - np.where(is_own, -np.inf, logits).max(axis=1)
    return leads


def held_out_draws(study: "Study", rule: Rule) -> Draws:
    """What `softmax` would draw for the held-out rows, were this rule stored."""
    taken = rule.taken(study.held_out.margins)
    scales = logit_scales(taken, study.exit_logits, study.full_logits)
    logits, dissents = study.full_logits.copy(), np.zeros(len(taken))
    for at, scale in enumerate(scales):
        logits[taken == at] = scale * study.exit_logits[at, taken == at]
    if study.depths[0] == 0 and rule.is_open[0]:
        dissents = dissent(study.exit_logits[0], logits) * (taken > 0)
        logits *= np.exp(-DISSENT_WEIGHT * dissents)[:, None]
    return Draws(logits[:, None], logits, {EXIT: study.depths[taken], DISSENT: dissents})
