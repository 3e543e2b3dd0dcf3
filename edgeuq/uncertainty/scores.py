"""The result of scoring some rows."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError
from edgeuq.tables.results.lines import as_records
from edgeuq.uncertainty.options import check_top_classes
from edgeuq.uncertainty.summary import Summary


class ResultShape(NamedTuple):
    """What all results of one plan share."""

    measures: tuple[str, ...]
    measure: str | None
    calibrated: bool = False
    top_classes: int | None = None
    origin: Mapping[str, str] = {}


class Scores:
    """One NumPy array per result field, with rows in input order.

    Which fields there are depends on the task, the method and the options: `fields()` gives
    those that these scores have, and reading another raises AttributeError. Each is `[rows]`
    unless it says otherwise.
    """

    prediction: Array
    """The label's name, or the predicted value. For a multi-label model, bool [rows, labels].
    With several targets, this and the `std`, `uncertainty`, `lower` and `upper` fields are
    [rows, targets]."""
    confidence: Array
    """The probability of the prediction."""
    probabilities: Array
    """[rows, labels], in the order of `labels`."""
    uncertainty: Array
    """The field that `measure` names. Higher is always less certain."""
    least_confidence: Array
    """One minus `confidence`, summed so that confident rows do not tie."""
    entropy: Array
    """The entropy of `probabilities`, in nats: the total uncertainty."""
    expected_entropy: Array
    """The mean of the samples' entropies: the aleatoric part."""
    mutual_information: Array
    """How far the model's own samples disagree: the epistemic part."""
    dropout_entropy: Array
    """The entropy of the samples' votes."""
    pl_variance: Array
    """Minus the variance of the logits across classes, with dropout off."""
    energy: Array
    """Minus the log-sum-exp of the logits."""
    std: Array
    """The predicted value's standard deviation, in the target's units."""
    aleatoric_std: Array
    """The part of `std` that is noise in the data."""
    epistemic_std: Array
    """The part of `std` that is the spread of the samples."""
    novelty: Array
    """The share of familiar rows that are less strange than this one; after `fit novelty`."""
    hybrid: Array
    """A mix of `novelty` and the default measure's rank."""
    set: Array
    """Bool [rows, labels], with `coverage`: the labels that may be true."""
    lower: Array
    """With `coverage`: where the interval starts."""
    upper: Array
    """With `coverage`: where the interval ends."""
    defer: Array
    """Bool, with any limit, such as `max_error`: whether a person should decide."""
    defer_reason: Array
    """With `defer`: "cut", "novel", "may-miss", "uncertain", "too-wide" or None."""
    exit: Array
    """With early exit: how many blocks the row went through; 0 if the student answered it."""

    __slots__ = ("_added", "_errors", "_positions", "_shape", "_summary")

    def __init__(
        self,
        summary: Summary,
        added: Mapping[str, Array],
        shape: ResultShape,
        errors: Mapping[int, str] | None = None,
        positions: Array | None = None,
    ) -> None:
        self._summary, self._added, self._shape = summary, added, shape
        self._errors, self._positions = errors, positions

    @property
    def calibrated(self) -> bool:
        """Whether a stored calibration was applied."""
        return self._shape.calibrated

    @property
    def version(self) -> str | None:
        """That of the bundle which gave these, if it has a policy."""
        return self._shape.origin.get("version")

    @property
    def policy(self) -> str | None:
        """The options that were in force, if the bundle has a policy."""
        return self._shape.origin.get("policy")

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the columns of `probabilities`, or of several targets."""
        return tuple(self._summary.labels.tolist())

    @property
    def measure(self) -> str | None:
        """The field that fills `uncertainty`; None where the method has no measure."""
        return self._shape.measure

    @property
    def measures(self) -> tuple[str, ...]:
        """The fields that could fill `uncertainty`; the default comes first."""
        return self._shape.measures

    @property
    def samples(self) -> Array:
        """The head's raw outputs, [rows, K, outputs]: logits, for a classifier."""
        return self._summary.uncalibrated().draws.samples

    @property
    def truncated(self) -> int:
        """How many texts were longer than the model takes."""
        return len(self._summary.draws.cut)

    @property
    def errors(self) -> dict[int, str]:
        """Why each skipped row was skipped, by its position in the input, from 0."""
        return dict(sorted((self._errors or {}).items()))

    @property
    def positions(self) -> Array:
        """Each scored row's position in the input, from 0. The fields hold no skipped row."""
        return np.arange(len(self)) if self._positions is None else np.asarray(self._positions)

    def quantiles(self, levels: Sequence[float]) -> Array:
        """Quantiles of each row's predicted value, as [rows, levels] or [rows, targets, levels].

        The scores need `std`.
        """
        if "std" not in self._shape.measures:
            raise OptionError("These scores have no `std`, so they have no quantiles.")
        if not all(0 < level < 1 for level in levels):
            raise OptionError(f"Quantile levels must lie above 0 and below 1, not {levels!r}.")
        quantiles: Array = cast(Any, self._summary).quantiles(levels)
        return quantiles

    def fields(self) -> dict[str, Array]:
        """Every result field, in the order in which `edgeuq score` writes them."""
        return {name: getattr(self, name) for name in self._names()}

    def records(self, top_classes: int | None = None) -> list[dict[str, Any]]:
        """A dict of plain values for each input row, as `edgeuq score` writes them in JSON Lines.

        `row` counts from 1, and numbers have 7 digits. A skipped row has only `row` and `error`.
        With `top_classes`, here or in `score`, `probabilities` has only so many, likeliest first.
        """
        check_top_classes(top_classes)
        if top_classes and "probabilities" not in self._summary.answers:
            raise OptionError("These scores have no `probabilities`. Leave out `top_classes`.")
        top = top_classes or self._shape.top_classes
        records = as_records((self.positions + 1).tolist(), self.fields(), self.labels, top)
        for record in records:
            record.update(self._shape.origin)
        records += [{"row": at + 1, "error": why} for at, why in self.errors.items()]
        return sorted(records, key=lambda record: record["row"])

    def _names(self) -> tuple[str, ...]:
        chosen = ("uncertainty",) if self._shape.measure else ()
        own = (name for name in self._shape.measures if name not in self._added)
        return (*self._summary.answers, *chosen, *own, *self._added)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._names()]

    def __len__(self) -> int:
        return len(self.samples)

    def __repr__(self) -> str:
        skipped = f", {len(self.errors)} skipped" if self.errors else ""
        return f"Scores({len(self)} rows{skipped}: {', '.join(self._names())})"

    if not TYPE_CHECKING:  # or a type checker would accept any misspelt field
        # The most read are spared a failed look-up.
        @property
        def uncertainty(self) -> Array:
            name = self._shape.measure
            if name is None:
                raise AttributeError  # which `__getattr__` words
            return self._added[name] if name in self._added else getattr(self._summary, name)

        @property
        def prediction(self) -> Array:
            return self._summary.prediction

        @property
        def defer(self) -> Array:
            if "defer" not in self._added:
                raise AttributeError
            return self._added["defer"]

        def __getattr__(self, name: str) -> Array:
            if name.startswith("_"):
                raise AttributeError(name)
            if name in self._added:
                return self._added[name]
            if name not in self._summary.answers and name not in self._shape.measures:
                raise AttributeError(
                    f"These scores have no {name!r}, only {', '.join(self._names())}."
                )
            values: Array = getattr(self._summary, name)
            return values
