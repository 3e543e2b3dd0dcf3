"""A row is a text, or a pair of texts."""

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from edgeuq.modalities.modality import MOST_PADDING, Lengths, Locate, ModelInput
from edgeuq.modalities.tensors import MADE_UP_ROWS
from edgeuq.modalities.text.reader import TextReader, text_rows
from edgeuq.modalities.text.tokens import TextPreprocessor, TextSettings
from edgeuq.tables import Inputs, ReadOptions

__all__ = ["Text", "TextSettings"]

_SENTENCE = "the old man said that it was a good day to walk to the house by the water"


@dataclass(frozen=True)
class Text:
    settings: TextSettings
    inputs: Sequence[ModelInput]

    suffixes: ClassVar[Mapping[str, str]] = {}
    own_options: ClassVar[Collection[str]] = ()
    rows_at_once: ClassVar[int] = sys.maxsize
    rows_per_parcel: ClassVar[int] = 512  # seconds of work, so a few thousand keep several busy

    @property
    def reader(self) -> TextReader:
        return TextReader(self.settings.pairs)

    @property
    def lengths(self) -> Lengths:
        fewest, most = self.settings.min_tokens, self.settings.max_tokens
        return Lengths(fewest, most, self.settings.ignores_padding, f"{most:,} tokens")

    @property
    def files(self) -> dict[str, str]:
        return {"tokenizer": self.settings.tokenizer}

    def faults(self) -> Iterator[str]:
        for item in self.inputs:
            if item.shape[:1] != ("batch",) or item.role == "values":
                yield f"the input {item.name!r} does not suit text rows"
        settings = self.settings
        in_order = 1 <= settings.min_tokens <= settings.max_tokens < 2**31
        if not in_order or settings.min_tokens > MOST_PADDING or not 0 <= settings.pad_id < 2**31:
            yield "its token limits or its padding id are impossible"

    def describe(self) -> str:
        texts = "a text or a pair of texts" if self.settings.pairs else "a text"
        side = "; a longer one loses its start" if self.settings.truncation_side == "left" else ""
        return f"{texts}, up to {self.lengths.limit}{side}"

    def rows(self, values: Any, options: ReadOptions) -> Inputs:
        return text_rows(values, self.settings.pairs, options)

    def made_up_rows(self, rng: "np.random.Generator") -> Inputs:
        lengths = rng.integers(8, 33, MADE_UP_ROWS).clip(max=max(self.settings.max_tokens // 2, 1))
        return [" ".join(rng.choice(_SENTENCE.split(), length)) for length in lengths]

    def preprocessor(self, locate: Locate) -> TextPreprocessor:
        return TextPreprocessor(*locate(self.settings.tokenizer), self.settings, self.inputs)
