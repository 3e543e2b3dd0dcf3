"""Made-up batches of several sizes and lengths, on which a packed file is checked."""

from collections.abc import Iterator, Sequence

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import ModelInput, TextSettings
from edgeuq.runtime.plan import ScorePlan
from edgeuq.runtime.prepared import Prepared, Rows
from edgeuq.runtime.text import TextPreprocessor, token_feed

_SIZES = ((1, 3), (3, 37), (16, 12), (1, 1024))  # rows and tokens
_BUDGET = 2**14  # in tokens, as a batch's: the packed graph takes all its draws at once


def probe_batches(plan: ScorePlan, *, positive: bool = False) -> Iterator[Prepared]:
    """With `positive`, numbers lie near 1, for models that take a log or a root of them."""
    manifest, prepare = plan.engine.bundle.manifest, plan.engine.prepare
    settings, rng = manifest.preprocess, np.random.default_rng(0)

    def cost(tokens: int) -> float:
        return sum(run.size(tokens) for run in plan.method.runs)

    for rows, tokens in _SIZES:
        while tokens > 3 and cost(tokens) > _BUDGET:
            tokens //= 2
        rows = min(rows, max(2, int(_BUDGET / cost(tokens))))
        if isinstance(settings, TextSettings):
            assert isinstance(prepare, TextPreprocessor)
            tokens = max(settings.min_tokens, min(tokens, settings.max_tokens))
            ids, segments = _texts(prepare, settings, rows, tokens, rng)
            yield _token_batch(ids, segments, settings, manifest.inputs)
        else:
            yield _tensors({i.name: _values(i, rows, rng, positive) for i in manifest.inputs}, rows)


def _texts(
    prepare: TextPreprocessor,
    settings: TextSettings,
    rows: int,
    tokens: int,
    rng: np.random.Generator,
) -> tuple[list[list[int]], list[list[int]]]:
    """Random words in the tokenizer's own frame. Lengths differ if the model ignores padding."""
    tokenizer = prepare.tokenizer
    special = {*tokenizer.get_added_tokens_decoder(), settings.pad_id}
    words = sorted(set(tokenizer.get_vocab().values()) - special) or [settings.pad_id]
    ids, segments = [], []
    for row in range(rows):
        frame = tokenizer.encode("a", "b" if settings.pairs and row % 2 else None)
        length = int(rng.integers(1, tokens + 1)) if row and settings.ignores_padding else tokens
        # The frame's first word, or its place, is repeated until the row is long enough.
        is_word = [not mark for mark in frame.special_tokens_mask]
        at = is_word.index(True) if any(is_word) else len(is_word) // 2
        added = max(length - len(is_word), 0)
        ids.append([*frame.ids[:at], *rng.choice(words, added).tolist(), *frame.ids[at:]][:length])
        segments.append([*frame.type_ids[:at], *[0] * added, *frame.type_ids[at:]][:length])
    return ids, segments


def _token_batch(
    ids: list[list[int]],
    segments: list[list[int]],
    settings: TextSettings,
    inputs: Sequence[ModelInput],
) -> Prepared:
    lengths = np.array([max(len(row), settings.min_tokens) for row in ids])

    def feed(rows: Rows) -> dict[str, Array]:
        chosen, width = np.arange(len(ids))[rows], int(lengths[rows].max())
        own_ids, own_segments = [ids[row] for row in chosen], [segments[row] for row in chosen]
        return token_feed(own_ids, own_segments, width, settings.pad_id, inputs)

    return Prepared(len(ids), feed, lengths)


def _values(item: ModelInput, rows: int, rng: np.random.Generator, positive: bool) -> Array:
    shape = (rows, *map(int, item.shape[1:]))
    if np.dtype(item.dtype).kind != "f":  # they may be categories, of which only 0 surely exists
        return np.zeros(shape, item.dtype)
    # Near rows and far ones, so that some are sure and some are not.
    spreads = np.geomspace(0.5, 3, rows).reshape(rows, *(1 for _ in shape[1:]))
    values = rng.uniform(0.5, 1, shape) if positive else spreads * rng.standard_normal(shape)
    return np.asarray(values, item.dtype)


def _tensors(feed: dict[str, Array], rows: int) -> Prepared:
    return Prepared(rows, lambda chosen: {name: array[chosen] for name, array in feed.items()})
