"""Which rows depend on each other, and dividing rows so that those stay together."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.distributions import normal_scores
from edgeuq.uncertainty.evidence import Groups, effective_rows
from edgeuq.uncertainty.keyed import shuffled

T = TypeVar("T")

FOLDS = 5
_FEWEST_IN_ORDER = 20  # rows, for their order to show anything
_PLAIN = 3.6  # standard errors of likeness, which about one independent file in a thousand shows
_FAINT = 1.0
_BLOCK_SPANS = 1.5  # how many times as long as the likeness a block is
_COMMON, _MIXED = 10, 0.1


class Grouping(NamedTuple):
    groups: Groups = None
    by: str = ""  # `column`, `copies` or `neighbours`


def find_groups(named: Groups, copies: Groups, kinds: Array, misfit: Array) -> Grouping:
    """Those that the user named, or else those that the file shows.

    `misfit` says how badly the model does on each row, in the file's order. It is compared only
    within each of the `kinds`, so that a file that is sorted by class shows nothing.
    """
    if named is not None:
        return Grouping(named, "column")
    own = np.arange(len(kinds)) if copies is None else copies
    first = np.unique(own, return_index=True)[1]
    if (blocks := _blocks(kinds[first], misfit[first])) is not None:
        return Grouping(blocks[own], "neighbours")
    return Grouping(copies, "" if copies is None else "copies")


def numbered(values: Array) -> Array:
    """Equal values, or equal rows of values, get one number, in the order of their first."""
    _, first, places = np.unique(
        values, return_index=True, return_inverse=True, axis=0 if values.ndim > 1 else None
    )
    return np.asarray(first.argsort().argsort()[places.ravel()])


def copies_among(hashes: Array, truth: Array | None = None) -> Groups:
    groups = numbered(hashes)
    if groups.max(initial=-1) + 1 == len(groups):
        return None
    return None if truth is not None and are_common_inputs(hashes, truth) else groups


def are_common_inputs(hashes: Array, truth: Array) -> bool:
    """Whether equal inputs are new draws of the few that there are, as with a table of switches.

    Copies agree in their labels, and come a few at a time, or the same number of times each.
    """
    inputs = numbered(hashes)
    counts, pairs = np.bincount(inputs), np.column_stack([inputs, numbered(truth)])
    is_mixed = np.bincount(np.unique(pairs, axis=0)[:, 0]) > 1
    is_many = counts[inputs].mean() >= _COMMON and np.gcd.reduce(counts) == 1
    return bool(is_many and counts[is_mixed].sum() >= _MIXED * counts[counts > 1].sum())


def _blocks(kinds: Array, misfit: Array) -> Groups:
    """Runs of rows that are longer than their likeness lasts. None if there is no likeness.

    A rare class may come in runs that the whole file hides, so each is also looked at alone.
    """
    members = np.split(kinds.argsort(kind="stable"), np.bincount(kinds).cumsum()[:-1])
    scores, worse = np.zeros(len(kinds)), np.zeros(len(kinds))
    for rows in filter(len, members):
        _, places, counts = np.unique(misfit[rows], return_inverse=True, return_counts=True)
        better = (counts.cumsum() - counts / 2) / len(rows)
        normal = -normal_scores(better)[places]
        scores[rows], worse[rows] = normal - normal.mean(), 1 - better[places]
    alone = [rows for rows in members if _FEWEST_IN_ORDER <= len(rows) < len(kinds)]
    blocks = _cut(scores, worse, _PLAIN)
    for rows in alone:
        own = _cut(scores[rows], worse[rows], math.sqrt(_PLAIN**2 + 2 * math.log(len(alone))))
        if own[-1] + 1 < len(np.unique(blocks[rows])):
            blocks[rows] = blocks.max() + 1 + own
    blocks = numbered(blocks)
    return blocks if blocks.max() + 1 < len(blocks) else None


def _cut(scores: Array, worse: Array, plain: float) -> Array:
    count, lasts = len(scores), 0
    if count >= _FEWEST_IN_ORDER:
        spans = np.unique(np.geomspace(1, count / 4, int(2 * math.log2(count))).astype(int))
        lasts = _likeness_lasts(scores, spans.tolist(), plain) or _bad_run(worse, spans, plain)
    return np.arange(count) * max(int(count / max(_BLOCK_SPANS * lasts, 1)), 1) // count


def _bad_run(worse: Array, spans: Array, plain: float) -> int:
    """The length of a run that is too bad for chance, or 0. A single one hardly shows as likeness.

    `worse` is the share of rows that fit worse. Its logs sum to a gamma, of which this is the tail.
    """
    sums = np.append(0, -np.log(worse).cumsum())
    means = np.array([(sums[span:] - sums[:-span]).max() / span for span in spans]).clip(1)
    surprise = spans * (means - 1 - np.log(means))
    is_plain = surprise.max() > plain**2 / 2 + math.log(len(worse))
    return int(spans[surprise.argmax()]) if is_plain else 0


def _likeness_lasts(scores: Array, spans: list[int], plain: float) -> int:
    """Over how many rows. 0 unless rows plainly resemble those before them."""
    count, sums = len(scores), np.append(0, scores.cumsum())
    places = np.arange(count)

    def likeness(nearest: int, farthest: int) -> float:
        """In standard errors that come from the products, so that a few cannot decide."""
        before = sums[(places - nearest).clip(0)] - sums[(places - farthest).clip(0)]
        products = scores * before
        return float(products.sum() / max(math.sqrt(products @ products), 1e-9))

    within = [likeness(0, span) for span in spans]
    if max(within) < plain:
        return 0
    at = int(np.argmax(within))
    while at + 1 < len(spans) and likeness(spans[at], spans[at + 1]) > _FAINT:
        at += 1
    return int(spans[at]) + 1


@dataclass(frozen=True)
class HoldOut:
    name: str  # fixes the shuffle, so that different fits set different rows aside
    share: float
    fewest: int = 0
    most: int = sys.maxsize

    def split(self, count: int, groups: Groups = None) -> tuple[Array, Array]:
        """The positions of the rows that stay, and of those that are held out, in whole groups."""
        groups = np.arange(count) if groups is None else numbered(groups)
        turns = shuffled(groups.max(initial=-1) + 1, self.name).argsort()[groups]
        order, ends = turns.argsort(kind="stable"), np.append(0, np.bincount(turns).cumsum())
        wanted = max(min(int(self.share * count), self.most), self.fewest)
        held = ends[min(int(ends.searchsorted(wanted)), max(len(ends) - 2, 0))]  # one group stays
        return order[held:], order[:held]


def folds_of(groups: Array) -> Array:
    """Each row's fold, for rows in random order. Too few groups are parted after all."""
    # Not stratified: every fold would then share each class's chance surplus, and reward its fit.
    own = numbered(groups)
    return (own if own.max(initial=0) else np.arange(len(own))) % FOLDS


def cross_validated(folds: Array, losses: Callable[[Array, Array], Array]) -> Array:
    """Each row's loss, by a function of the rows to fit to and the rows to judge."""
    found = np.empty(len(folds))
    for fold in np.unique(folds):
        found[folds == fold] = losses(folds != fold, folds == fold)
    return found


def simplest_near_best(losses: Mapping[T, Array], groups: Array) -> T:
    """The first within a standard error of the best, which alone is often just lucky."""
    best = min(losses.values(), key=lambda each: float(each.sum()))

    def is_near(choice: T) -> bool:
        excess = losses[choice] - best
        return bool(excess.mean() <= excess.std() / effective_rows(excess, groups) ** 0.5)

    return next(filter(is_near, losses))
