"""Texts, or pairs of texts, to token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import BundleError, first_line
from edgeuq.modalities.modality import ModelInput, Positions, Prepared, Preprocess
from edgeuq.modalities.statistics import InputStatistics, TokenShares
from edgeuq.modalities.text.reader import text_rows

_TEXTS_PER_CALL = 256  # bounds the tokenizer's memory, which also holds what it cut off
_CHARACTERS_A_TOKEN = 4

_WORD_STARTS = ("\u0120", "\u2581")  # a space, as byte-level BPE and SentencePiece write it
_UNKNOWN = ("[UNK]", "<unk>")  # a Unigram model does not name its own


@dataclass(frozen=True, kw_only=True)
class TextSettings(Preprocess):
    kind: Literal["text"] = "text"
    tokenizer: str = "tokenizer.json"
    max_tokens: int
    min_tokens: int = 1  # shorter texts are padded to this, whatever their batch
    pad_id: int = 0
    ignores_padding: bool = False  # if not, only rows of one length share a batch
    pairs: bool = False
    truncation_side: Literal["right", "left"] = "right"  # the end that a text loses
    # Where both texts of a pair are cut, which keeps a token more if they cannot have half each.
    odd_token_to: Literal["longer", "first"] = "longer"
    prompt: str = ""  # goes before a text, or before the first of a pair
    strip: bool = False  # whether the spaces around a text are then removed

    def as_tokenized(self, row: Any) -> Any:
        first, *second = (row,) if isinstance(row, str) else row
        texts = [text.strip() if self.strip else text for text in (self.prompt + first, *second)]
        return tuple(texts) if second else texts[0]


class TextPreprocessor:
    def __init__(
        self, path: Path, content: bytes, settings: TextSettings, inputs: Sequence[ModelInput]
    ) -> None:
        from tokenizers import Tokenizer

        try:
            self.tokenizer = Tokenizer.from_buffer(content)
        except Exception as error:
            raise BundleError(
                f"Cannot read {path}: {first_line(error)}. "
                "Check the bundle with `edgeuq info --verify`, or upgrade tokenizers."
            ) from error
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(settings.max_tokens, direction=settings.truncation_side)
        self._settings = settings
        self._inputs = inputs

    @cached_property
    def statistics(self) -> InputStatistics:
        kinds = token_kinds(self.tokenizer, self._settings.pad_id)
        names = [item.name for item in self._inputs if item.role == "ids"]
        return InputStatistics(tuple(TokenShares(input=name, kinds=kinds) for name in names))

    def __call__(self, texts: Any) -> Prepared:
        rows = text_rows(texts, self._settings.pairs)
        if self._settings.prompt or self._settings.strip:
            rows = list(map(self._settings.as_tokenized, rows))
        ids: list[list[int]] = []
        segments, truncated = [], []
        for start in range(0, len(rows), _TEXTS_PER_CALL):
            for encoding in self._encode(rows[start : start + _TEXTS_PER_CALL]):
                if encoding.overflowing:
                    truncated.append(len(ids))
                ids.append(encoding.ids)
                segments.append(encoding.type_ids)
        return self._prepared(ids, segments, truncated)

    def made_up(
        self, rows: int, tokens: int, rng: "np.random.Generator", positive: bool = False
    ) -> Prepared:
        """Random words in the tokenizer's frame. Lengths differ if the model ignores padding."""
        tokenizer, settings = self.tokenizer, self._settings
        special = {*tokenizer.get_added_tokens_decoder(), settings.pad_id}
        words = sorted(set(tokenizer.get_vocab().values()) - special) or [settings.pad_id]
        ids, segments = [], []
        for row in range(rows):
            frame = tokenizer.encode("a", "b" if settings.pairs and row % 2 else None)
            length = (
                int(rng.integers(1, tokens + 1)) if row and settings.ignores_padding else tokens
            )
            # The frame's first word, or its place, is repeated until the row is long enough.
            is_word = [not mark for mark in frame.special_tokens_mask]
            at = is_word.index(True) if any(is_word) else len(is_word) // 2
            added = max(length - len(is_word), 0)
            ids.append(
                [*frame.ids[:at], *rng.choice(words, added).tolist(), *frame.ids[at:]][:length]
            )
            segments.append([*frame.type_ids[:at], *[0] * added, *frame.type_ids[at:]][:length])
        return self._prepared(ids, segments, ())

    def files(self) -> dict[str, bytes]:
        """As it is set up here: it cuts long texts, and does not pad."""
        return {"tokenizer": self.tokenizer.to_str().encode()}

    def _prepared(
        self, ids: list[list[int]], segments: list[list[int]], truncated: Sequence[int]
    ) -> Prepared:
        lengths = np.array([max(len(row), self._settings.min_tokens) for row in ids], np.int64)

        def feed(rows: Positions) -> dict[str, Array]:
            if len(ids) == 1 and len(ids[0]) == lengths[0] and isinstance(rows, slice):
                return _unpadded_feed(ids[0], segments[0], self._inputs)
            chosen = range(len(ids))[rows] if isinstance(rows, slice) else rows.tolist()
            return token_feed(
                [ids[row] for row in chosen],
                [segments[row] for row in chosen],
                int(lengths[rows].max()),
                self._settings.pad_id,
                self._inputs,
            )

        return Prepared(len(ids), feed, lengths, truncated)

    def _encode(self, rows: list[Any]) -> list[Any]:
        if len(rows) == 1:  # waking the tokenizer's threads costs more than one text does
            return [self._encode_one(rows[0])]
        usual = (
            [row for row in rows if not self._is_cut_here(row)] if self._settings.pairs else rows
        )
        encodings: list[Any] = self.tokenizer.encode_batch_fast(usual)
        if len(usual) == len(rows):
            return encodings
        others = iter(encodings)
        return [self._cut_pair(row) if self._is_cut_here(row) else next(others) for row in rows]

    def _encode_one(self, row: Any) -> Any:
        if isinstance(row, str):
            return self.tokenizer.encode(row)
        return self._cut_pair(row) if self._is_cut_here(row) else self.tokenizer.encode(*row)

    def _is_cut_here(self, row: Any) -> bool:
        """The tokenizer would pair each piece cut from one text with each cut from the other."""
        settings = self._settings
        return not isinstance(row, str) and (
            settings.odd_token_to == "first"
            or len(row[0]) * len(row[1]) > (_CHARACTERS_A_TOKEN * settings.max_tokens) ** 2
        )

    def _cut_pair(self, pair: Any) -> Any:
        """The shorter text keeps up to half of the room, and the other the rest."""
        settings = self._settings
        first, second = (self.tokenizer.encode(text, add_special_tokens=False) for text in pair)
        room = max(settings.max_tokens - self.tokenizer.num_special_tokens_to_add(True), 0)
        sizes = [len(each) + sum(map(len, each.overflowing)) for each in (first, second)]
        if sum(sizes) > room:
            first_leads = sizes[0] > (room // 2 if settings.odd_token_to == "first" else sizes[1])
            longer, shorter = (first, second) if first_leads else (second, first)
            shorter.truncate(room // 2, direction=settings.truncation_side)
            longer.truncate(room - len(shorter), direction=settings.truncation_side)
        return self.tokenizer.post_process(first, second)


def token_feed(
    ids: Sequence[Sequence[int]],
    segments: Sequence[Sequence[int]],
    width: int,
    pad_id: int,
    inputs: Sequence[ModelInput],
) -> dict[str, Array]:
    """Exactly the graph's inputs, padded on the right to `width` tokens."""
    # An empty text counts as one padding token: attention over nothing is undefined.
    lengths = np.array([max(len(row), 1) for row in ids])
    feed = {}
    for item in inputs:
        if item.role == "lengths":
            values = lengths
        elif item.role == "attention_mask":
            values = np.arange(width) < lengths[:, None]
        elif item.role == "position_ids":
            values = np.tile(np.arange(width), (len(ids), 1))
        else:
            rows, filler = (ids, pad_id) if item.role == "ids" else (segments, 0)
            values = np.full((len(rows), width), filler)
            for position, row in enumerate(rows):
                values[position, : len(row)] = row
        feed[item.name] = values.astype(item.dtype, copy=False)
    return feed


def _unpadded_feed(
    ids: list[int], segments: list[int], inputs: Sequence[ModelInput]
) -> dict[str, Array]:
    """One text, in few calls: after a model has swept the caches, each takes microseconds."""
    count = len(ids)
    by_role = {
        "ids": ids,
        "segment_ids": segments,
        "attention_mask": [1] * count,
        "position_ids": range(count),
        "lengths": count,
    }
    return {item.name: np.array([by_role[item.role]], item.dtype) for item in inputs}


def token_kinds(tokenizer: Any, pad_id: int) -> Array:
    """For `TokenShares`: the unknown token, and the pieces that go on a split word."""
    vocabulary: dict[str, int] = tokenizer.get_vocab()
    tokens, ids = np.array(list(vocabulary), object), np.array(list(vocabulary.values()), np.int64)
    kinds = np.zeros((ids.max(initial=0) + 2, 3), bool)
    kinds[ids, 0] = True
    kinds[ids, 2] = _continuing(tokens, tokenizer.model)
    kinds[[at for at, each in tokenizer.get_added_tokens_decoder().items() if each.special]] = False
    for name in (getattr(tokenizer.model, "unk_token", None), *_UNKNOWN):
        if name in vocabulary:
            kinds[vocabulary[name]] = True, True, False
    kinds[min(pad_id, len(kinds) - 1)] = False  # or a row's shares would depend on its batch
    return kinds


def _continuing(tokens: Array, model: Any) -> list[bool] | bool:
    if prefix := getattr(model, "continuing_subword_prefix", None):
        return [token.startswith(prefix) for token in tokens]
    if suffix := getattr(model, "end_of_word_suffix", None):
        return [not token.endswith(suffix) for token in tokens]
    if any(token.startswith(_WORD_STARTS) for token in tokens):
        return [token[:1].isalpha() and not token.startswith(_WORD_STARTS) for token in tokens]
    return False  # whole words, or single letters
