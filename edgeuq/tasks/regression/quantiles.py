"""The `quantiles` output kind. A sample holds one value for each of the output's levels.

Between and beyond those, the quantile function is linear in the level's normal score. So a
Gaussian's quantiles give back its mean and its standard deviation.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from edgeuq.arrays import Array
from edgeuq.backports import cached_property
from edgeuq.errors import OptionError
from edgeuq.tasks.regression.results import Distribution
from edgeuq.uncertainty.distributions import normal_scores


def are_levels(levels: Sequence[float]) -> bool:
    ascending = len(levels) > 1 and all(low < high for low, high in itertools.pairwise(levels))
    return ascending and 0 < levels[0] < 0.5 < levels[-1] < 1


def parse_levels(text: str) -> tuple[float, ...]:
    """From `0.05,0.5,0.95`, in the order written."""
    try:
        levels = tuple(float(level) for level in text.split(","))
    except ValueError:
        levels = ()
    if not are_levels(sorted(levels)):
        raise OptionError(
            f"Cannot use the quantile levels {text!r}. Give different numbers between 0 and 1, "
            "on both sides of 0.5, such as 0.05,0.5,0.95."
        )
    return levels


class Quantiles(Distribution):
    @cached_property
    def answers(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("prediction", *(f"q{level}" for level in self.output.levels))

    def __getattr__(self, name: str) -> Array:
        if not name.startswith("q0") or name not in self.answers:
            raise AttributeError(name)
        return self.quantiles([float(name[1:])])[:, 0]

    @property
    def interval_levels(self) -> tuple[float, float]:
        return self.output.levels[0], self.output.levels[-1]

    @cached_property
    def centres(self) -> Array:
        return self._interpolated(self._sorted, [0.5])[:, :, 0]

    @cached_property
    def noise_variance(self) -> Array:
        return np.asarray(np.square(self._stds).mean(axis=1))

    def standard_quantiles(self, levels: Sequence[float]) -> Array:
        offsets = self._interpolated(self._sorted.mean(axis=1), levels) - self.prediction[:, None]
        own_std = self._stds.mean(axis=1, keepdims=True)
        normal = np.broadcast_to(normal_scores(levels), offsets.shape).copy()
        return np.asarray(np.divide(offsets, own_std, out=normal, where=own_std > 0))

    @cached_property
    def _sorted(self) -> Array:
        return self.in_target_units(np.sort(self.draws.samples, axis=2))

    @cached_property
    def _stds(self) -> Array:
        """Of the Gaussian with each sample's outer quantiles: [rows, K]."""
        widths = self._sorted[:, :, -1] - self._sorted[:, :, 0]
        return np.asarray(widths / np.ptp(normal_scores(self.interval_levels)))

    def _interpolated(self, quantiles: Array, levels: Sequence[float]) -> Array:
        known, wanted = normal_scores(self.output.levels), normal_scores(levels)
        above = np.searchsorted(known, wanted).clip(1, len(known) - 1)
        share = (wanted - known[above - 1]) / (known[above] - known[above - 1])
        return np.asarray(quantiles[..., above - 1] * (1 - share) + quantiles[..., above] * share)
