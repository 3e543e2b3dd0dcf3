"""What a model takes, how rows become that, and made-up inputs to trace and check it with."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from edgeuq.arrays import Array
from edgeuq.bundle import ModelInput, Preprocess, TextSettings
from edgeuq.graph.shapes import Probe
from edgeuq.runtime.text import token_feed


@dataclass(frozen=True)
class InputPlan:
    inputs: tuple[ModelInput, ...]
    settings: Preprocess
    tokenizer: Tokenizer | None = None
    example: dict[str, Array] | None = None  # where made-up numbers might not be valid input

    def within_limits(self, tokens: int) -> int:
        if not isinstance(self.settings, TextSettings):
            return 0
        return max(self.settings.min_tokens, min(tokens, self.settings.max_tokens))

    def generate(self, rows: int, tokens: int, seed: int, *, ragged: bool = False) -> Probe:
        """With `ragged`, every text but the first is shorter, and padded."""
        rng = np.random.default_rng(seed)
        tokens = self.within_limits(tokens)
        if not isinstance(self.settings, TextSettings):
            return Probe(
                rows, 0, {item.name: self._values(item, rows, rng) for item in self.inputs}
            )
        shorter = rng.integers(
            self.within_limits(tokens // 3), max(tokens, 2), rows - 1, endpoint=True
        )
        lengths = [tokens, *(np.minimum(shorter, tokens) if ragged else [tokens] * (rows - 1))]
        return self.texts_of(lengths, tokens, rng)

    def texts_of(self, lengths: Sequence[int], width: int, rng: np.random.Generator) -> Probe:
        """Random words between the tokenizer's own special tokens, padded to `width`."""
        assert self.tokenizer is not None and isinstance(self.settings, TextSettings)
        special = {*self.tokenizer.get_added_tokens_decoder(), self.settings.pad_id}
        words = sorted(set(self.tokenizer.get_vocab().values()) - special) or [self.settings.pad_id]
        frame = self.tokenizer.encode("a")
        marks = frame.special_tokens_mask
        start, end = (marks.index(0), len(marks) - marks[::-1].index(0)) if 0 in marks else (0, 0)
        ids = [
            [*frame.ids[:start], *rng.choice(words, length).tolist()][: length - len(marks) + end]
            + frame.ids[end:]
            for length in lengths
        ]
        ids = [row[:length] for row, length in zip(ids, lengths, strict=True)]
        second = int(
            self.settings.pairs and max(self.tokenizer.encode("a", "b").type_ids, default=0)
        )
        segments = [[second * (i > len(row) // 2) for i in range(len(row))] for row in ids]
        feed = token_feed(ids, segments, width, self.settings.pad_id, self.inputs)
        return Probe(len(lengths), width, feed)

    def probes(self) -> list[Probe]:
        """The three that `probe_shapes` wants. The first is a typical short text."""
        short = self.within_limits(23)
        if isinstance(self.settings, TextSettings) and short == self.settings.max_tokens:
            short = self.within_limits(short // 2)
        return [
            self.generate(2, short, 1),
            self.generate(3, short, 2),
            self.generate(2, short + 48, 3),
        ]

    def save_tokenizer(self, folder: Path) -> None:
        if self.tokenizer is not None and isinstance(self.settings, TextSettings):
            (folder / self.settings.tokenizer).write_text(self.tokenizer.to_str(), encoding="utf-8")

    def _values(self, item: ModelInput, rows: int, rng: np.random.Generator) -> Array:
        shape = (rows, *map(int, item.shape[1:]))
        if self.example is None:
            floats = np.dtype(item.dtype).kind == "f"
            return (rng.standard_normal(shape) if floats else np.zeros(shape)).astype(item.dtype)
        known = self.example[item.name]
        if len(known) > 1 or known.dtype.kind != "f":
            return known[np.resize(rng.permutation(len(known)), rows)]
        # Copies of one row would hide a graph that mixes rows up. Zeros and whole numbers may be
        # categories, so only the other values vary.
        jitter = 1 + 0.1 * rng.standard_normal(shape) * (known % 1 != 0)
        varied: Array = (known * jitter).astype(item.dtype)
        return varied
