"""Running raw texts through both the source's own tokenizer and the bundle's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from edgeuq.export.checking.parity import preprocessing_differs
from edgeuq.export.sources.libraries import explained, quiet_transformers
from edgeuq.modalities.modality import ModelInput, Preprocessor
from edgeuq.modalities.text.tokens import TextSettings
from edgeuq.spelling import option

_AWKWARD = {
    "splitting into tokens": "the film's 2nd half isn't bad: 7.5/10, (really)... see www.a-b.org!",
    "treatment of an empty text": "",
    "treatment of spaces": "  a\tfine \n film\u00a0 here\u200b \r\n",
    "treatment of letter case": "A FINE Film, Straße İstanbul ÉCOLE",
    "treatment of accents": "naïve café cafe\u0301 ﬁne ２ ½ й",  # noqa: RUF001
    "treatment of other scripts": "東京に行きます。 안녕하세요 привет مرحبا नमस्ते 🙂",
}
_MOST_ADDED = 300
_VOCABULARY_TEXTS = 16


@dataclass(frozen=True)
class RawTextCheck:
    own: Any  # the source's Transformers tokenizer
    limit: int  # the model's or the user's
    pads_as_own: bool  # to `limit`, on the tokenizer's side
    settings: TextSettings
    inputs: Sequence[ModelInput]
    examples: Sequence[Any]

    def __call__(self, prepare: Preprocessor) -> int:
        with quiet_transformers():
            # A row that is cut may differ for that reason, so it comes after those that test it.
            cases = sorted(self._cases(), key=lambda case: self._is_cut_by_chance(*case))
            for step, row in cases:
                self._compare(step, row, prepare([row]).feed(slice(None)))
        return len(cases)

    def _is_cut_by_chance(self, step: str, row: Any) -> bool:
        return (
            not step.startswith("cutting") and len(self._encode(row)["input_ids"][0]) >= self.limit
        )

    def _cases(self) -> Iterator[tuple[str, Any]]:
        """Each row with the step that it tests. The first to differ names the cause."""
        yield "framing with special tokens", "a"
        yield from _AWKWARD.items()
        added = list(self.own.get_added_vocab())[:_MOST_ADDED]
        for token in dict.fromkeys([*self.own.all_special_tokens[:_MOST_ADDED], *added]):
            yield "treatment of special tokens typed as text", f"a {token} b{token}c"
        for seed in range(_VOCABULARY_TEXTS):
            yield "vocabulary", self._text(min(self.limit // 4 + 1, 40), seed)
        long = self._text(self.limit + 9, _VOCABULARY_TEXTS)
        yield "cutting of long texts", long
        if self.settings.pairs:
            yield from (("joining of pairs", pair) for pair in [("a", "b"), ("a", ""), ("", "b")])
            longer = f"{self._text(9, 0)} {long}"
            for pair in [(long, "a"), ("a", long), (long, longer), (longer, long), (long, long)]:
                yield "cutting of long pairs", pair
        yield from (("tokenizing of the example", row) for row in self.examples)

    def _text(self, words: int, seed: int) -> str:
        ids = np.random.default_rng(seed).integers(len(self.own), size=words).tolist()
        special = set(self.own.all_special_ids)
        known = {each: self.own.decode([each]).strip() for each in set(ids) - special}
        return " ".join(known.get(each) or "a" for each in ids)

    def _encode(self, row: Any, *, padded: bool = False) -> Any:
        with explained(f"{type(self.own).__name__} fails on {_brief(row)}", _remedy()):
            # As a batch, since alone it takes an empty second text for none.
            return self.own(
                *([text] for text in ([row] if isinstance(row, str) else row)),
                truncation=True,
                max_length=self.limit,
                padding="max_length" if padded else False,
                return_token_type_ids=True,
            )

    def _compare(self, step: str, row: Any, feed: dict[str, Any]) -> None:
        name, encoded = type(self.own).__name__, self._encode(row, padded=self.pads_as_own)
        wanted = {"ids": encoded["input_ids"][0], "segment_ids": encoded["token_type_ids"][0]}
        for item in self.inputs:
            if (expected := wanted.get(item.role)) is None:
                continue
            filler = self.settings.pad_id if item.role == "ids" else 0
            expected = [*expected, *[filler] * (self.settings.min_tokens - len(expected))]
            if (found := feed[item.name][0].tolist()) != expected:
                is_padding = self.pads_as_own and sorted(found) == sorted(expected)
                case = f"{_brief(row)}: {item.name} {_first_difference(found, expected)}"
                raise preprocessing_differs(
                    "padding" if is_padding else step, name, case, _remedy()
                )


def _first_difference(found: list[int], expected: list[int]) -> str:
    at = next(i for i, (ours, own) in enumerate(zip_longest(found, expected)) if ours != own)
    return f"from position {at} is {found[at : at + 4]}, not {expected[at : at + 4]}"


def _remedy() -> str:
    return f"If you have the model's own tokenizer.json, give it with {option('--tokenizer')}."


def _brief(row: Any) -> str:
    return text if len(text := repr(row)) <= 60 else f"{text[:57]}..."
