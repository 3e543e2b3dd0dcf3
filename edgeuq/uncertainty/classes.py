"""What follows from class probabilities, whichever output kind gives them."""

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.conformal import SET_RULES, Cover
from edgeuq.uncertainty.lazy import cached_property
from edgeuq.uncertainty.summary import Summary


def entropy(probabilities: Array) -> Array:
    """In nats, over the last axis."""
    terms = probabilities * np.log(np.maximum(probabilities, np.finfo(np.float64).tiny))
    nats: Array = 0.0 - terms.sum(axis=-1)  # unlike negation, this never gives -0.0
    return nats


class Classes(Summary):
    task = "classification"
    answers = ("prediction", "confidence", "probabilities")

    @cached_property
    def probabilities(self) -> Array:
        raise NotImplementedError

    @cached_property
    def predicted_class(self) -> Array:
        classes: Array = self.probabilities.argmax(axis=1)
        return classes

    @cached_property
    def prediction(self) -> Array:
        return self.labels.take(self.predicted_class)

    @cached_property
    def confidence(self) -> Array:
        top: Array = self.probabilities.max(axis=1)
        return top

    @cached_property
    def least_confidence(self) -> Array:
        # The sum of the other classes: 1 - max would round to 0 for every confident row.
        ascending = self.probabilities.copy()
        ascending.sort(axis=1)
        others: Array = np.add.reduce(ascending[:, :-1], axis=1)
        return others

    @cached_property
    def entropy(self) -> Array:
        return entropy(self.probabilities)

    def mistakes(self, truth: Array) -> Array:
        wrong: Array = self.predicted_class != truth
        return wrong

    def nonconformity(self, truth: Array, rule: str) -> Array:
        return SET_RULES[rule](self.probabilities)[np.arange(len(truth)), truth]

    def covering(self, cover: Cover) -> dict[str, Array]:
        members = SET_RULES[cover.rule](self.probabilities) <= cover.limits
        if cover.keep_top:
            members[np.arange(len(members)), self.predicted_class] = True
        return {"set": members}
