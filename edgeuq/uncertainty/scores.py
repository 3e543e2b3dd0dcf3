"""The result of scoring some rows."""

from collections.abc import Mapping, Sequence

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError
from edgeuq.uncertainty.regression import Regression
from edgeuq.uncertainty.summary import Summary


class Scores:
    """One NumPy array per result field, with rows in input order.

    Every result has `prediction` and `samples`. A classifier's has `confidence`,
    `probabilities` ([rows, labels]) and `uncertainty`, and the measures that its method
    supports, such as `entropy`. Stored fits add `novelty`, `hybrid`, `set` (bool [rows, labels])
    and `defer`. A regression's has `std`, `aleatoric_std` and `epistemic_std`, as far as its
    method knows them, and with a coverage, `lower` and `upper`. `fields()` gives all that this
    one has, and `calibrated` says whether a stored calibration was applied.
    """

    __slots__ = ("_added", "_measure", "_measures", "_summary", "calibrated")

    def __init__(
        self,
        summary: Summary,
        measures: tuple[str, ...],
        measure: str | None,
        added: Mapping[str, Array] | None = None,
        calibrated: bool = False,
    ) -> None:
        self._summary = summary
        self._measures = measures
        self._measure = measure
        self._added = added or {}
        self.calibrated = calibrated

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the columns of `probabilities`."""
        return tuple(self._summary.labels.tolist())

    @property
    def measure(self) -> str | None:
        """The field that fills `uncertainty`; None where the method has no measure."""
        return self._measure

    @property
    def measures(self) -> tuple[str, ...]:
        """The fields that could fill `uncertainty`; the default comes first."""
        return self._measures

    @property
    def samples(self) -> Array:
        """The head's raw outputs, [rows, K, outputs]: logits, for a classifier."""
        return self._summary.draws.samples

    @property
    def truncated(self) -> int:
        """How many texts were longer than the model takes."""
        return self._summary.draws.truncated

    def quantiles(self, levels: Sequence[float]) -> Array:
        """Of each row's predicted distribution, where the scores have `std`: [rows, levels]."""
        if not isinstance(self._summary, Regression) or "std" not in self._measures:
            raise EdgeuqError("These scores have no `std`, so they have no quantiles.")
        if not all(0 < level < 1 for level in levels):
            raise EdgeuqError(f"Quantile levels must lie above 0 and below 1, not {levels!r}.")
        return self._summary.quantiles(levels)

    def fields(self) -> dict[str, Array]:
        """Every result field, in the order in which `edgeuq score` writes them."""
        return {name: getattr(self, name) for name in self._names()}

    def _names(self) -> tuple[str, ...]:
        chosen = ("uncertainty",) if self._measure else ()
        own = (name for name in self._measures if name not in self._added)
        return (*self._summary.answers, *chosen, *own, *self._added)

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "uncertainty" and self._measure:
            name = self._measure
        if name in self._added:
            return self._added[name]
        if name not in self._summary.answers and name not in self._measures:
            raise AttributeError(f"These scores have no {name!r}, only {', '.join(self._names())}.")
        values: Array = getattr(self._summary, name)
        return values

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._names()]

    def __len__(self) -> int:
        return len(self.samples)

    def __repr__(self) -> str:
        return f"Scores({len(self)} rows: {', '.join(self._names())})"
