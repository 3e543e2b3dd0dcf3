"""A classifier's fields, as nodes. They mirror `results.py` and `dirichlet.py`.

Samples are [batch, K, classes], and every field keeps those three axes. No formula subtracts
nearly equal numbers, so float32 keeps its relative precision however confident a row is.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar, cast

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.pack.tasks.summary import Lifted, SummaryNodes
from edgeuq.pack.terms import TINY, Term
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.summary import PREDICTED

_LIFTED_LOG = -30.0  # low enough for first-order terms to be exact in float32
_WIDEST_GAP = 1e30
_SHIFT = 4.0  # from here on, the series below are good to float32's precision
_STEPS = np.arange(1, _SHIFT + 1)
_LEAST_LOG, _LARGEST_LOG = -40.0, 50.0
_SLOPE_BELOW = 0.03  # a smaller step is taken along the slope, as a difference would be noise


class LogitsNodes(SummaryNodes):
    lifted_measures: ClassVar[tuple[str, ...]] = (
        "least_confidence",
        "entropy",
        "expected_entropy",
        "mutual_information",
    )

    @cached_property
    def probabilities(self) -> Term:
        return self.is_top.choose(self.mean, self.mean * (-self.lift).exp())

    @property
    def prediction(self) -> Term:
        return self._deciding.mean.op("ArgMax", axis=-1)

    @property
    def confidence(self) -> Term:
        if self._deciding is self:
            return self.mean.max(2)
        return self._deciding.is_top.choose(self.probabilities, 0.0).sum(2)

    @cached_property
    def least_confidence(self) -> Lifted:
        if self._deciding is self:
            return self._beside_top
        agrees = (self._deciding.is_top & self.is_top).cast().max(2) > 0.0
        others = agrees.choose(self._beside_top.scaled, 1.0 - self.confidence)
        return Lifted(others, agrees.choose(self.lift, 0.0))

    @cached_property
    def _beside_top(self) -> Lifted:
        return Lifted(self.is_top.choose(0.0, self.mean).sum(2), self.lift)

    @cached_property
    def _deciding(self) -> "LogitsNodes":
        """Whose likeliest class is the prediction."""
        return cast(LogitsNodes, self.uncalibrated) if self.keeps_prediction else self

    @property
    def entropy(self) -> Lifted:
        return self._with_true_logs(self._entropy(self.mean))

    @cached_property
    def expected_entropy(self) -> Lifted:
        return self._entropy_of_samples

    @cached_property
    def mutual_information(self) -> Lifted:
        return self._information_between

    @property
    def dropout_entropy(self) -> Term:
        return self._entropy(self.draws.samples.one_hot_of_largest(self.width).cast().mean(1))

    @property
    def pl_variance(self) -> Term:
        return -self.draws.noise_free.variance(2)

    @property
    def energy(self) -> Term:
        return -self.draws.samples.log_sum_exp(2).mean(1)

    @property
    def passed_over(self) -> Term:
        return self._deciding.is_top.choose(PREDICTED, self.probabilities)

    def covering(self, cover: Cover) -> dict[str, Term]:
        # A nonconformity near 1 is compared by its complement, which float32 can resolve.
        limits = cover.limits
        if cover.rule == "aps":
            members = self._aps_members(np.asarray(limits))
        else:
            others = ~self.is_top & (self.probabilities >= np.asarray(1.0 - limits))
            # In float64, 1 - p is 0 for all that lie within half a step of 1.
            fits = self._beside_top.reported() <= np.asarray(limits + 2.0**-53)
            members = (self.is_top & fits) | others
        return {"set": members | self._deciding.is_top if cover.keep_top else members}

    @staticmethod
    def unresolved(expected: Mapping[str, Array], cover: Cover) -> Array:
        # This close to 0 or 1, `score` itself decides by the rounding of float64.
        at_the_top = np.abs(expected["least_confidence"][:, None] - cover.limits) < 1e-15
        return np.asarray(
            at_the_top | (np.abs(expected["probabilities"] - (1 - cover.limits)) < 1e-15)
        )

    @cached_property
    def is_top(self) -> Term:
        return self.mean.one_hot_of_largest(self.width)

    @cached_property
    def mean(self) -> Term:
        return self.lifted_samples.mean(1)

    @cached_property
    def lifted_samples(self) -> Term:
        """Each sample's probabilities, with all but the top class's `exp(lift)` times too large."""
        raised = self._logits - self._best_rival + _LIFTED_LOG
        is_raised = ~self._leads_first_sample & (self.lift > 0.0)
        weights = is_raised.choose(raised, self._logits).exp()
        return weights / weights.sum(2)

    @cached_property
    def lift(self) -> Term:
        """0, unless one class leads every sample by far."""
        return (_LIFTED_LOG - self._best_rival).at_least(0.0)

    @cached_property
    def _logits(self) -> Term:
        """Calibrated, with 0 for the largest."""
        gaps = (self.draws.samples.max(2) - self.draws.samples).at_most(_WIDEST_GAP)
        if self.calibrator is None:
            return -gaps
        if self.calibrator.ndim == 1:
            biased = gaps * -float(self.calibrator[0]) + self.calibrator[1:]
            return biased - biased.max(2)
        starts, slopes = self.calibrator.tolist()
        logits: Term = (gaps - starts[-1]).at_least(0.0) * -slopes[-1]
        for start, end, slope in zip(starts, starts[1:], slopes, strict=False):
            logits -= (gaps.at_most(end) - start).at_least(0.0) * slope
        return logits

    @cached_property
    def _leads_first_sample(self) -> Term:
        return self._logits.part(1, 0, 1).one_hot_of_largest(self.width)

    @cached_property
    def _best_rival(self) -> Term:
        return self._leads_first_sample.choose(-np.inf, self._logits).max(1, 2)

    def _entropy(self, probabilities: Term) -> Term:
        is_top = probabilities.one_hot_of_largest(self.width)
        others = is_top.choose(0.0, probabilities).sum(2)
        return -(probabilities * is_top.choose((-others).log1p(), probabilities.log())).sum(2)

    def _with_true_logs(self, lifted_entropy: Term) -> Lifted:
        return Lifted(lifted_entropy + self.lift * self._beside_top.scaled, self.lift)

    @cached_property
    def _entropy_of_samples(self) -> Lifted:
        return self._with_true_logs(self._entropy(self.lifted_samples).mean(1))

    @cached_property
    def _information_between(self) -> Lifted:
        """The samples' mean divergence from their mean, as a sum with no negative term."""
        offsets = self.is_top.choose(0.0, self.lifted_samples - self.mean)
        offsets = self.is_top.choose(-offsets.sum(2), offsets)
        divergence = (offsets / self.mean.at_least(TINY)).divergence()
        return Lifted((self.mean * divergence).sum(2).mean(1), self.lift)

    def _aps_members(self, limits: Array) -> Term:
        descending, order = self.probabilities.sorted(self.width, descending=True)
        before = descending.op("Pad", [0, 0, 1, 0, 0, 0], 2.0).part(2, 0, self.width)
        opens_tie = (descending < before).cast()
        tie = (opens_tie.op("CumSum", 2) - 1.0).cast(ir.DataType.INT64)
        zeros = descending * 0.0

        def by_class(sums: Term) -> Term:
            """Classes that tie all take the sum of the first."""
            of_tie = zeros.op("ScatterElements", tie, sums * opens_tie, axis=2, reduction="add")
            shared = of_tie.op("GatherElements", tie, axis=2)
            return zeros.op("ScatterElements", order, shared, axis=2)

        above = by_class(descending.op("CumSum", 2, exclusive=1))
        rest = by_class(descending.op("CumSum", 2, reverse=1))
        is_low = limits < 0.5
        within_low = above <= np.where(is_low, limits, -np.inf)
        return within_low | (rest >= np.where(is_low, np.inf, 1 - limits))


class DirichletNodes(LogitsNodes):
    @cached_property
    def expected_entropy(self) -> Lifted:
        scaled = self._entropy_of_samples.scaled - self._information_within
        return Lifted(scaled.at_least(0.0), self.lift)

    @cached_property
    def mutual_information(self) -> Lifted:
        scaled = self._information_between.scaled + self._information_within
        return Lifted(scaled.at_least(0.0), self.lift)

    @cached_property
    def _information_within(self) -> Term:
        means = self.lifted_samples
        is_top = means.one_hot_of_largest(self.width)
        others = is_top.choose(0.0, means).sum(2)
        drop = -(-others).log1p()  # of the top class's log-concentration, below the precision's
        log_precision = self.draws.samples.log_sum_exp(2)
        logs = log_precision - is_top.choose(drop, self.lift - means.log())
        rises = _digamma_excess(logs) - _digamma_excess(log_precision)
        along_slope = drop * _excess_slope(log_precision - drop * 0.5)
        rises = (is_top & (others < _SLOPE_BELOW)).choose(along_slope, rises)
        return (means * rises).sum(2).mean(1)


def _digamma_excess(log: Term) -> Term:
    """digamma(x + 1) - log(x), from log(x)."""
    x = _bounded_exp(log)
    inverse = 1.0 / (x + _SHIFT)
    square = inverse * inverse
    series = square * (1 / 12 - square * (1 / 120 - square * (1 / 252 - square / 240.0)))
    below_bound = (_LEAST_LOG - log).at_least(0.0)
    steps = _over_steps(1.0 / (x.op("Unsqueeze", [3]) + _STEPS))
    return (_SHIFT / x).log1p() + inverse * 0.5 - series - steps + below_bound


def _excess_slope(log: Term) -> Term:
    """How fast that excess rises as log(x) falls."""
    x = _bounded_exp(log)
    inverse = 1.0 / (x + _SHIFT)
    square = inverse * inverse
    series = inverse * (0.5 - inverse * (1 / 6 - square * (1 / 30 - square / 42.0)))
    each = x.op("Unsqueeze", [3])
    shifted = each + _STEPS
    return inverse * _SHIFT + x * inverse * series - _over_steps(each / shifted / shifted)


def _bounded_exp(log: Term) -> Term:
    return log.at_least(_LEAST_LOG).at_most(_LARGEST_LOG).exp()


def _over_steps(terms: Term) -> Term:
    return terms.op("ReduceSum", [3], keepdims=0)


NODES = {"logits": LogitsNodes, "dirichlet": DirichletNodes}
