"""A regression's fields, as nodes. They mirror `results.py` and `quantiles.py`.

Spreads are taken before the target's mean is added, which would round them away.
"""

from abc import abstractmethod
from functools import cached_property

import numpy as np

from edgeuq.arrays import Array
from edgeuq.pack.tasks.summary import SummaryNodes
from edgeuq.pack.terms import TINY, Term
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.distributions import normal_scores

_LEAST_REACH = 1e-9


class DistributionNodes(SummaryNodes):
    @cached_property
    def centres(self) -> Term:
        """In the model's own units: [batch, K, 1]."""
        return self.draws.samples.part(2, 0, 1)

    @property
    @abstractmethod
    def noise_std(self) -> Term:
        """Before calibration, in the model's own units."""

    @cached_property
    def prediction(self) -> Term:
        return self.centres.mean(1) * self._unit + np.asarray(self.output.target_mean, float)

    @cached_property
    def epistemic_std(self) -> Term:
        # Less the first, so that equal samples give exactly 0.
        return _root_mean_square(_centred(self.centres - self.centres.part(1, 0, 1))) * self._unit

    @cached_property
    def aleatoric_std(self) -> Term:
        factors = 1.0 if self.calibrator is None else self.calibrator
        return self.noise_std * np.asarray(np.sqrt(factors) * self._unit)

    @cached_property
    def std(self) -> Term:
        larger = self.aleatoric_std.at_least(self.epistemic_std)
        ratio = self.aleatoric_std.at_most(self.epistemic_std) / larger.at_least(TINY)
        return larger * (ratio * ratio + 1.0).op("Sqrt")

    def covering(self, cover: Cover) -> dict[str, Term]:
        below, above = (reach * float(cover.limits) for reach in self._least_reaches)
        return {"lower": self.prediction - below, "upper": self.prediction + above}

    @property
    def spans(self) -> Term:
        return self._least_reaches[0] + self._least_reaches[1]

    @cached_property
    def _least_reaches(self) -> list[Term]:
        return [reach.at_least(np.asarray(_LEAST_REACH * self._unit)) for reach in self._reaches]

    @property
    def _reaches(self) -> tuple[Term, Term]:
        return self.std, self.std

    @property
    def _unit(self) -> Array:
        return np.asarray(self.output.target_std, float)


class ValueNodes(DistributionNodes):
    @cached_property
    def centres(self) -> Term:
        """[batch, K, targets]."""
        return self.draws.samples

    @property
    def noise_std(self) -> Term:
        """1 in the target's units, so that the calibrator's factor is the variance itself."""
        return self.centres.part(1, 0, 1) * 0.0 + np.asarray(
            (self.calibrator is not None) / self._unit
        )


class GaussianNodes(DistributionNodes):
    @property
    def noise_std(self) -> Term:
        logs = self.draws.samples.part(2, 1, 2)
        largest = logs.max(1)
        return (largest * 0.5).exp() * (logs - largest).exp().mean(1).op("Sqrt")


class QuantilesNodes(DistributionNodes):
    def field(self, name: str) -> Term:
        names = [f"q{level}" for level in self.output.levels]
        if name not in names:
            return super().field(name)
        return self.prediction + self._offset(names.index(name))

    @cached_property
    def centres(self) -> Term:
        shares = [np.interp(0, self._scores, column) for column in np.eye(self.width)]
        return (self._sorted * np.array(shares)).sum(2)

    @property
    def noise_std(self) -> Term:
        return _root_mean_square(self._stds)

    @property
    def _reaches(self) -> tuple[Term, Term]:
        return self._offset(0).op("Abs"), self._offset(self.width - 1).op("Abs")

    def _offset(self, level: int) -> Term:
        return self.std * self._standard_quantiles.part(2, level, level + 1)

    @cached_property
    def _standard_quantiles(self) -> Term:
        own_std = self._stds.mean(1)
        offsets = (self._sorted - self.centres).mean(1)
        return (own_std > 0.0).choose(offsets / own_std, self._scores)

    @cached_property
    def _sorted(self) -> Term:
        return self.draws.samples.sorted(self.width)[0]

    @cached_property
    def _stds(self) -> Term:
        widths = self._sorted.part(2, self.width - 1, self.width) - self._sorted.part(2, 0, 1)
        return widths / float(np.ptp(self._scores))

    @property
    def _scores(self) -> Array:
        return normal_scores(self.output.levels)


def _centred(samples: Term) -> Term:
    return samples - samples.mean(1)


def _root_mean_square(samples: Term) -> Term:
    """Over the samples, in units of the largest, so that no square overflows or vanishes."""
    largest = samples.op("Abs").max(1)
    shares = samples / largest.at_least(TINY)
    return largest * (shares * shares).mean(1).op("Sqrt")


NODES = {"value": ValueNodes, "gaussian": GaussianNodes, "quantiles": QuantilesNodes}
