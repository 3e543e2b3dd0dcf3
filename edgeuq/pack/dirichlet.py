"""The fields of the `dirichlet` output kind, as nodes. They mirror `uncertainty/dirichlet.py`."""

from functools import cached_property

import numpy as np

from edgeuq.pack.classes import LogitsNodes
from edgeuq.pack.lifted import Lifted
from edgeuq.pack.terms import Term

_SHIFT = 4.0  # from here on, the series below are good to float32's precision
_STEPS = np.arange(1, _SHIFT + 1)
_LEAST_LOG, _LARGEST_LOG = -40.0, 50.0
_SLOPE_BELOW = 0.03  # a smaller step is taken along the slope, as a difference would be noise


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
