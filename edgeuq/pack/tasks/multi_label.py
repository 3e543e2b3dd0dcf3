"""A multi-label model's fields, as nodes. They mirror `results.py`.

Samples are [batch, K, labels], and every field keeps those three axes. Each formula starts from a
label's less likely side, so float32 keeps its relative precision however confident a row is.
"""

from functools import cached_property
from typing import ClassVar

import numpy as np

from edgeuq.pack.tasks.summary import Lifted, SummaryNodes
from edgeuq.pack.terms import TINY, Term
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.summary import PREDICTED

_LIFTED_LOG = -30.0  # low enough for first-order terms to be exact in float32
_LARGEST_LOGIT = 1e30
_SERIES_BELOW = 0.1


class LabelNodes(SummaryNodes):
    lifted_measures: ClassVar[tuple[str, ...]] = ("least_confidence", "entropy", "expected_entropy")

    @property
    def probabilities(self) -> Term:
        return _log_sigmoid(self._logits).exp()

    @cached_property
    def prediction(self) -> Term:
        return (self._raw_logits if self.keeps_prediction else self._logits) > 0.0

    @property
    def confidence(self) -> Term:
        return _log_sigmoid(self._leads).sum(2).exp()

    @cached_property
    def least_confidence(self) -> Lifted:
        doubt = _Doubt(self._logits)
        behind = (-self._leads).at_least(0.0).sum(2) * doubt.lift.at_most(-_LIFTED_LOG).exp()
        scaled = doubt.log_losses.sum(2) + behind
        total = scaled * (-doubt.lift).exp()
        series = 1.0 - total * (1 / 2 - total * (1 / 6 - total * (1 / 24 - total / 120.0)))
        direct = (1.0 - (-total).exp()) / total.at_least(_SERIES_BELOW)
        return Lifted(scaled * (total < _SERIES_BELOW).choose(series, direct), doubt.lift)

    @property
    def entropy(self) -> Lifted:
        return _Doubt(self._logits).mean_entropy()

    @property
    def expected_entropy(self) -> Lifted:
        return _Doubt(self._calibrated(self._samples)).mean_entropy()

    @property
    def mutual_information(self) -> Term:
        """The samples' mean divergence from their mean, as a sum with no negative term."""
        unlikely = _log_sigmoid(
            (self._raw_logits > 0.0).choose(-self._samples, self._samples)
        ).exp()
        mean = unlikely.mean(1)
        offsets, rest = unlikely - mean, 1.0 - mean
        of_unlikely = mean * (offsets / mean.at_least(TINY)).divergence()
        return (of_unlikely + rest * (-offsets / rest).divergence()).sum(2).mean(1)

    @property
    def dropout_entropy(self) -> Term:
        votes = (self._samples > 0.0).cast().mean(1)
        return -(votes * votes.log() + (1.0 - votes) * (1.0 - votes).log()).sum(2)

    @property
    def passed_over(self) -> Term:
        return self.prediction.choose(PREDICTED, self.probabilities)

    def covering(self, cover: Cover) -> dict[str, Term]:
        members = -self._logits <= np.asarray(cover.limits)
        return {"set": members | self.prediction if cover.keep_top else members}

    @cached_property
    def _samples(self) -> Term:
        return self.draws.samples.at_least(-_LARGEST_LOGIT).at_most(_LARGEST_LOGIT)

    @cached_property
    def _raw_logits(self) -> Term:
        present, absent = (_log_sigmoid(z).log_sum_exp(1) for z in (self._samples, -self._samples))
        return present - absent

    @cached_property
    def _logits(self) -> Term:
        return self._calibrated(self._raw_logits)

    @cached_property
    def _leads(self) -> Term:
        """Of each label's prediction. Biases can make one negative."""
        return self.prediction.choose(self._logits, -self._logits)

    def _calibrated(self, logits: Term) -> Term:
        return (
            logits if self.calibrator is None else logits * self.calibrator[0] + self.calibrator[1]
        )


class _Doubt:
    """Each label's odds of being wrong, `exp(lift)` times too large where all are tiny."""

    def __init__(self, logits: Term) -> None:
        self._sizes = logits.op("Abs")
        nearest = -(-self._sizes).max(1, 2)
        self.lift = (nearest + _LIFTED_LOG).at_least(0.0)
        self._lifted = (nearest - self._sizes - nearest.at_most(-_LIFTED_LOG)).exp()
        self._odds = (-self._sizes).exp()

    @property
    def log_losses(self) -> Term:
        odds = self._odds.at_least(1e-10)
        return self._lifted * (odds.log1p() / odds)

    def mean_entropy(self) -> Lifted:
        each = self.log_losses + self._lifted * self._sizes / (self._odds + 1.0)
        return Lifted(each.sum(2).mean(1), self.lift)


def _log_sigmoid(logits: Term) -> Term:
    return logits.at_most(0.0) - (-logits.op("Abs")).exp().log1p()


NODES = {"multi-label": LabelNodes}
