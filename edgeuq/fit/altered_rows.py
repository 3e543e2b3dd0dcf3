"""More rows for a student to learn from: its teacher can label any number of them."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.modalities.text.tokens import TextPreprocessor

Words = list[str]
_DROPPED, _REPLACED = 0.15, 0.2  # of the words of a garbled row
_MOST_MIXED, _SHORTEST_MOVED = 0.5, 16


def altered_rows(rows: Sequence[Any], prepare: TextPreprocessor, seed: int = 0) -> Iterator[Any]:
    """Endlessly, and the same each time. Both texts of a pair are altered in the same way."""
    alter = _Alterations(prepare, seed)
    while True:
        row, other = alter.chance.choices(rows, k=2)
        way = alter.chance.choice((alter.span, alter.join, alter.swap, alter.garble))
        donors = (other, other) if isinstance(other, str) else other
        texts = []
        for text, donor in zip((row,) if isinstance(row, str) else row, donors, strict=False):
            words, gap = _split(text)
            texts.append(gap.join(way(words, _split(donor)[0])).strip() or text)
        yield texts[0] if isinstance(row, str) else tuple(texts)


def altered_values(values: Array, is_signal: bool, rng: "np.random.Generator") -> Array:
    """A batch of one input, in which each row has taken something from another.

    A picture, a clip or a window is also moved. In a flat row, whole numbers may be categories.
    """
    rows = (len(values), *[1] * (values.ndim - 1))
    others = values[rng.permutation(len(values))]
    shares = rng.uniform(0, _MOST_MIXED, rows) * (rng.random(rows) < 0.5)
    mixed = values + shares * (others.astype(np.float64) - values)
    if not is_signal:
        own = np.where((values % 1 == 0) & (others % 1 == 0), values, mixed)
        return np.where(rng.random(values.shape) < _REPLACED, others, own).astype(values.dtype)
    axes = [at for at, size in enumerate(values.shape[1:]) if size >= _SHORTEST_MOVED]
    for row in mixed if axes else ():
        reach = np.array(row.shape)[axes] // 8
        row[...] = np.roll(row, tuple(rng.integers(-reach, reach + 1)), axes)
    return np.asarray(mixed, values.dtype)


def _split(text: str) -> tuple[Words, str]:
    """Its words and what joins them. Some scripts have no spaces, and are cut between letters."""
    words = text.split()
    return (words, " ") if len(words) > 1 or text.isascii() else (list(text), "")


class _Alterations:
    def __init__(self, prepare: TextPreprocessor, seed: int) -> None:
        self.chance = random.Random(seed)
        self._tokenizer = prepare.tokenizer

    def span(self, words: Words, donor: Words = []) -> Words:  # noqa: B006
        """Mostly short: a short one costs little, and shows which words made the answer."""
        length = math.ceil((len(words) + 1) ** self.chance.random()) - 1
        return self._piece(words, length)

    def join(self, words: Words, donor: Words) -> Words:
        """Parts of two rows may disagree, as the parts of a hard row do."""
        halves = (self._piece(w, self.chance.randint(1, len(w) // 2 + 2)) for w in (words, donor))
        return [word for half in halves for word in half]

    def swap(self, words: Words, donor: Words) -> Words:
        """A span in which one word is any that the model knows, since new rows have new words."""
        span = self.span(words)
        at = self.chance.randrange(max(len(span), 1))
        word = self._tokenizer.decode([self.chance.randrange(self._tokenizer.get_vocab_size())])
        return [*span[:at], word.strip(), *span[at + 1 :]]

    def garble(self, words: Words, donor: Words) -> Words:
        """The whole row with a few words lost or changed: the model doubts none of its own rows."""
        kept = [word for word in words if self.chance.random() > _DROPPED]
        return [
            self.chance.choice(donor) if donor and self.chance.random() < _REPLACED else word
            for word in kept
        ]

    def _piece(self, words: Words, length: int) -> Words:
        start = self.chance.randint(0, max(len(words) - length, 0))
        return words[start : start + max(length, 1)]
