"""The `logits` output kind: class probabilities, the measures of their uncertainty, and sets."""

from collections.abc import Callable
from math import exp
from typing import Any, cast

import numpy as np

from edgeuq.arrays import Array
from edgeuq.backports import cached_property
from edgeuq.tasks.classification.biases import apply_biases
from edgeuq.tasks.classification.curves import apply_curve, apply_curve_to_few
from edgeuq.uncertainty.conformal import UNCOVERABLE, Cover
from edgeuq.uncertainty.distributions import as_float64, entropy, quick_mean_softmax, softmax
from edgeuq.uncertainty.summary import PREDICTED, Draws, Output, Summary

_FEW_NUMBERS = 32  # on which NumPy's calls cost more than Python's loop


def lac_scores(probabilities: Array) -> Array:
    return 1 - probabilities


def aps_scores(probabilities: Array) -> Array:
    """The total probability of the classes that are strictly more probable than each.

    APS adds a random share of the class's own probability. Leaving that out keeps the guarantee,
    makes a set depend on its row alone, and always admits the top class.
    """
    order = np.argsort(-probabilities, axis=1)
    descending = np.take_along_axis(probabilities, order, axis=1)
    above = np.zeros_like(descending)
    above[:, 1:] = descending.cumsum(axis=1)[:, :-1] * (descending[:, 1:] < descending[:, :-1])
    scores = np.empty_like(above)
    # A tied class was given 0, and takes the score of the first class of its tie.
    np.put_along_axis(scores, order, np.maximum.accumulate(above, axis=1), axis=1)
    return scores


# From probabilities to each class's nonconformity, both [rows, classes].
SET_RULES: dict[str, Callable[[Array], Array]] = {"lac": lac_scores, "aps": aps_scores}


class Logits(Summary):
    answers = ("prediction", "confidence", "probabilities")

    @staticmethod
    def measures(output: Output, sampled: bool, calibrated: bool) -> tuple[str, ...]:
        spread = ("expected_entropy", "mutual_information", "dropout_entropy")
        return (
            "least_confidence",
            "entropy",
            *(spread if sampled else ()),
            "pl_variance",
            *(() if output.normalised else ("energy",)),
        )

    @classmethod
    def for_one_row(cls, output: Output, sampled: bool) -> type[Summary]:
        is_plain = cls is Logits and not sampled and output.width <= _FEW_NUMBERS
        return FewLogits if is_plain else cls

    def _calibrated(self) -> Array:
        logits, calibrator = self.draws.samples, self.calibrator
        if calibrator is None:
            return logits
        return (apply_curve if calibrator.ndim == 2 else apply_biases)(logits, calibrator)

    @cached_property
    def sample_probabilities(self) -> Array:
        return softmax(self._calibrated())

    @cached_property
    def probabilities(self) -> Array:
        logits = self.draws.samples
        if len(logits) == 1:
            quick = quick_mean_softmax(logits if self.calibrator is None else self._calibrated())
            if quick is not None:
                return quick
        total = np.add.reduce(self.sample_probabilities, axis=1)
        return np.ascontiguousarray(total / logits.shape[1])

    @cached_property
    def predicted_class(self) -> Array:
        if not self.keeps_prediction:
            classes: Array = self.probabilities.argmax(axis=1)
        elif self.draws.samples.shape[1] == 1:
            classes = self.draws.samples[:, 0].argmax(axis=1)
        else:
            classes = cast(Logits, self.uncalibrated()).predicted_class
        return classes

    @cached_property
    def _is_top_predicted(self) -> bool:
        """In every row. A curve keeps the order of one sample's classes."""
        if not self.keeps_prediction or self.calibrator is None:
            return True
        if self.calibrator.ndim == 2 and self.draws.samples.shape[1] == 1:
            return True
        return bool(self.probabilities.argmax(axis=1).tolist() == self.predicted_class.tolist())

    @cached_property
    def prediction(self) -> Array:
        return self.labels.take(self.predicted_class)

    @cached_property
    def confidence(self) -> Array:
        if not self._is_top_predicted:
            return self.probabilities[np.arange(len(self.probabilities)), self.predicted_class]
        top: Array = self.probabilities.max(axis=1)
        return top

    @cached_property
    def least_confidence(self) -> Array:
        # The sum of the other classes: 1 - max would round to 0 for every confident row.
        chances = self.probabilities
        if not self._is_top_predicted:
            return np.asarray(np.sort(self.passed_over, axis=1)[:, 1:].sum(axis=1))
        if len(chances) == 1 and chances.size <= _FEW_NUMBERS:
            alone = np.empty(1)
            alone[0] = sum(sorted(chances.tolist()[0])[:-1])
            return alone
        ascending = chances.copy()
        ascending.sort(axis=1)
        others: Array = np.add.reduce(ascending[:, :-1], axis=1)
        return others

    @cached_property
    def entropy(self) -> Array:
        return entropy(self.probabilities)

    @cached_property
    def expected_entropy(self) -> Array:
        mean: Array = entropy(self.sample_probabilities).mean(axis=1)
        return mean

    @cached_property
    def mutual_information(self) -> Array:
        """A calibrator shrinks it unevenly, and spoils it as a ranking."""
        return cast(Logits, self.uncalibrated() if self.raw_information else self)._information()

    def _information(self) -> Array:
        difference: Array = np.maximum(self.entropy - self.expected_entropy, 0.0)
        return difference

    @cached_property
    def dropout_entropy(self) -> Array:
        rows, k, classes = self.draws.samples.shape
        cells = self.draws.samples.argmax(axis=2) + classes * np.arange(rows)[:, None]
        votes = np.bincount(cells.ravel(), minlength=rows * classes).reshape(rows, classes)
        return entropy(votes / k)

    @cached_property
    def pl_variance(self) -> Array:
        negated: Array = -as_float64(self.draws.noise_free).var(axis=1)
        return negated

    @cached_property
    def energy(self) -> Array:
        top = (logits := as_float64(self.draws.samples)).max(axis=2, keepdims=True)
        logits -= top
        energies = -top[..., 0] - np.log(np.exp(logits, out=logits).sum(axis=2))
        mean: Array = energies.mean(axis=1)
        return mean

    @property
    def passed_over(self) -> Array:
        chances = self.probabilities.copy()
        chances[np.arange(len(chances)), self.predicted_class] = PREDICTED
        return chances

    def mistakes(self, truth: Array) -> Array:
        wrong: Array = self.predicted_class != truth
        return wrong

    def nonconformity(self, truth: Array, rule: str) -> Array:
        scores = SET_RULES[rule](self.probabilities)[np.arange(len(truth)), truth]
        return np.where(truth < 0, UNCOVERABLE, scores)

    def covering(self, cover: Cover) -> dict[str, Array]:
        members = SET_RULES[cover.rule](self.probabilities) <= cover.limits
        if cover.keep_top:
            members[np.arange(len(members)), self.predicted_class] = True
        return {"set": members}


class FewLogits(Logits):
    """One row's single sample. What a device reads of it is worked out in Python's numbers, since
    NumPy's calls would take longer than a small model does."""

    def __init__(
        self,
        draws: Draws,
        output: Output,
        labels: Array,
        calibrator: Array | None = None,
        raw_information: bool = False,
        keeps_prediction: bool = False,
    ) -> None:
        super().__init__(draws, output, labels, calibrator, raw_information, keeps_prediction)
        logits = draws.samples.tolist()[0][0]
        numbers = [] if calibrator is None else calibrator.tolist()
        chosen, doubt, self._powers = weigh_few(logits, numbers, self.keeps_prediction)
        self.prediction = labels[chosen : chosen + 1].copy()
        self.least_confidence = np.array([doubt])

    @cached_property
    def probabilities(self) -> Array:
        total = sum(self._powers)
        return np.array([[each / total for each in self._powers]])


def weigh_few(
    logits: list[float], calibrator: list[Any], keeps_prediction: bool
) -> tuple[int, float, list[float]]:
    """The predicted class, its `least_confidence`, and the probabilities up to a factor."""
    top = max(logits)
    chosen = logits.index(top)
    if not calibrator:
        powers = [exp(each - top) for each in logits]
    elif type(slope := calibrator[0]) is list:
        powers = list(map(exp, apply_curve_to_few(logits, *calibrator)))
    else:
        shifted = [calibrator[at] - (top - each) * slope for at, each in enumerate(logits, 1)]
        top = max(shifted)
        powers = [exp(each - top) for each in shifted]
    if not keeps_prediction:
        chosen = powers.index(1.0)
    others = sum(powers[:chosen]) + sum(powers[chosen + 1 :])
    return chosen, others / (others + powers[chosen]), powers
