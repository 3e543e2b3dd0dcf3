"""Working out how to feed a text model, and checking that against its own tokenizer."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, cast

import numpy as np
from tokenizers import Tokenizer

from edgeuq.errors import EdgeuqError, first_line
from edgeuq.export.modalities.plan import InputEvidence, InputExport, InputPlan
from edgeuq.export.modalities.text_tokenizers import (
    LoadedTokenizer,
    TextKeys,
    load_tokenizer,
    token_limit,
    word_tokenizer,
)
from edgeuq.export.parity import preprocessing_differs
from edgeuq.export.sources.libraries import explained, quiet_transformers
from edgeuq.export.sources.source import TextRules
from edgeuq.export.tracing.source_model import Argument, SourceModel
from edgeuq.graph.shapes import Probe
from edgeuq.modalities.modality import ModelInput, Preprocessor, Role
from edgeuq.modalities.text.reader import text_rows
from edgeuq.modalities.text.tokens import TextSettings, token_feed
from edgeuq.spelling import option
from edgeuq.tables import Inputs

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

_ROLE_HINTS: tuple[tuple[str, Role], ...] = (
    ("mask", "attention_mask"),
    ("type", "segment_ids"),
    ("segment", "segment_ids"),
    ("position", "position_ids"),
    ("len", "lengths"),
)
_OPTIONAL_ROLES = {"attention_mask": "attention_mask", "mask": "attention_mask"}
_UNLIMITED_TOKENS = 100_000  # for a model with no limit of its own; it bounds memory
_LONGEST_MINIMUM = 64
_LONGEST_JOINED, _ROWS_FOR_A_JOINED = 512, 8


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
        texts = self.settings.as_tokenized(row)
        with explained(f"{type(self.own).__name__} fails on {_brief(row)}", _remedy()):
            # As a batch, since alone it takes an empty second text for none.
            return self.own(
                *([text] for text in ([texts] if isinstance(texts, str) else texts)),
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


@dataclass(frozen=True)
class TextPlan(InputPlan):
    settings: TextSettings
    tokenizer: Tokenizer = field(kw_only=True)

    def generate(self, rows: int, tokens: int, seed: int, *, ragged: bool = False) -> Probe:
        rng, tokens = np.random.default_rng(seed), self.within_limits(tokens)
        shorter = rng.integers(
            self.within_limits(tokens // 3), max(tokens, 2), rows - 1, endpoint=True
        )
        lengths = [tokens, *(np.minimum(shorter, tokens) if ragged else [tokens] * (rows - 1))]
        return self.texts_of(lengths, tokens, rng)

    def with_extremes(self, rows: Inputs, prepare: Preprocessor) -> Inputs:
        """Adds texts that are several rows joined, since a few units grow far larger in those."""
        sizes = prepare(rows).lengths
        assert sizes is not None
        most = min(self.settings.max_tokens, _LONGEST_JOINED) / sizes.mean()
        if most < 2:
            return rows
        rng, joined = np.random.default_rng(0), list[Any]()
        for count in np.linspace(2, most, len(rows) // _ROWS_FOR_A_JOINED).tolist():
            parts = [rows[at] for at in rng.integers(len(rows), size=(round(count),))]
            pairs = ((each,) if isinstance(each, str) else each for each in parts)
            first, *second = map(" ".join, zip(*pairs, strict=False))
            joined.append((first, *second) if second else first)
        return [*rows, *joined]

    def texts_of(self, lengths: Sequence[int], width: int, rng: "np.random.Generator") -> Probe:
        """Random words between the tokenizer's own special tokens, padded to `width`."""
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


def _claims(given: InputEvidence) -> bool:
    is_transformer = "input_ids" in given.argument_names and given.source.config is not None
    return bool(given.tokenizer or given.declared.values.get("vocabulary") or is_transformer)


def _plan(given: InputEvidence) -> tuple[InputPlan, Any]:
    source, named, declared = given.source, given.tokenizer, given.declared.read(TextKeys, "text")
    if named and declared.vocabulary:
        raise EdgeuqError(
            f"Give either {option('--tokenizer')} or a vocabulary in {option('--preprocess')}, "
            "not both."
        )
    if declared.vocabulary:
        loaded = word_tokenizer(declared)
    elif location := named or source.assets:
        loaded = load_tokenizer(location, lowercase=source.texts.lowercase)
    else:
        raise EdgeuqError(
            f"{source.description} takes text, and its tokenizer is missing. Add "
            f"{option('--tokenizer')} with a hub id, a folder, a tokenizer.json or a vocab.txt."
        )
    if getattr(source.config, "type_vocab_size", 2) < 2:
        loaded = dataclasses.replace(loaded, has_segments=False)
    own_limit = source.texts.max_tokens or loaded.max_tokens
    limits = [
        n for n in (token_limit(source.module, source.config), own_limit, declared.max_tokens) if n
    ]
    longest = declared.pad_to or min(limits, default=_UNLIMITED_TOKENS)
    plan = _plan_with(given.model, loaded, declared, longest, source.texts)
    rows = given.example_rows(plan)
    if loaded.own is None:
        return plan, rows
    fixed = _fixed_length(given.model)
    check = RawTextCheck(
        own=loaded.own,
        limit=fixed or longest,
        pads_as_own=bool(fixed) and not declared.pad_to and loaded.own.pad_token_id is not None,
        settings=plan.settings,
        inputs=plan.inputs,
        examples=[] if rows is None else text_rows(rows, plan.settings.pairs),
    )
    return dataclasses.replace(plan, check_raw=check), rows


def _fixed_length(model: SourceModel) -> int | None:
    shape = model.arguments()[0].row_shape
    return shape[0] if shape else None


def _plan_with(
    model: SourceModel, loaded: LoadedTokenizer, declared: TextKeys, longest: int, rules: TextRules
) -> TextPlan:
    arguments, fixed = model.arguments(), _fixed_length(model)
    settings = TextSettings(
        max_tokens=fixed or longest,
        min_tokens=fixed or declared.pad_to or 1,
        pad_id=loaded.pad_id or 0,
        # Without a separator, the model could not tell where the second text starts.
        pairs=rules.pairs and any(loaded.tokenizer.encode("a", "b").special_tokens_mask),
        truncation_side=loaded.truncation_side,
        prompt=rules.prompt,
        strip=rules.strip,
    )
    room = settings.max_tokens - loaded.tokenizer.num_special_tokens_to_add(True)
    if settings.pairs and room % 2 and not getattr(loaded.own, "is_fast", True):
        settings = dataclasses.replace(settings, odd_token_to="first")
    plan = TextPlan(
        _inputs(arguments, loaded.has_segments),
        settings,
        files={settings.tokenizer: loaded.tokenizer.to_str().encode()},
        assumed=loaded.assumed,
        tokenizer=loaded.tokenizer,
    )
    _check_vocabulary(model, plan)
    if settings.min_tokens == 1 and not settings.pairs:
        settings = dataclasses.replace(settings, min_tokens=_shortest(model, plan))
    plan = dataclasses.replace(plan, settings=settings)
    ignores_padding = _ignores_padding(model, plan)
    return dataclasses.replace(
        plan, settings=dataclasses.replace(settings, ignores_padding=ignores_padding)
    )


def _inputs(arguments: Sequence[Argument], has_segments: bool) -> tuple[ModelInput, ...]:
    optional = _OPTIONAL_ROLES | ({"token_type_ids": "segment_ids"} if has_segments else {})
    ids = next((each for each in arguments if each.name == "input_ids"), arguments[0])
    inputs = []
    for argument in arguments:
        hinted = (role for hint, role in _ROLE_HINTS if hint in argument.name.lower())
        role: str | None = next(hinted, None) if argument.required else optional.get(argument.name)
        role = "ids" if argument is ids else role
        if role is None and argument.required:
            raise EdgeuqError(
                f"The model needs {argument.name!r}, which cannot be made from a text. Give it a "
                "default, or wrap the model so that it takes token ids and, if it needs them, "
                "attention_mask, token_type_ids or lengths."
            )
        if role is not None:
            inputs.append(
                ModelInput(
                    name=argument.name,
                    role=cast(Role, role),
                    dtype=cast(Any, argument.dtype or "int64"),
                    shape=("batch",) if role == "lengths" else ("batch", "tokens"),
                )
            )
    return tuple(inputs)


def _check_vocabulary(model: SourceModel, plan: TextPlan) -> None:
    """Run the highest id, which the wrong tokenizer would otherwise reach only on the device."""
    feed = dict(plan.generate(2, _LONGEST_MINIMUM, 0).feed)
    ids = feed[next(item.name for item in plan.inputs if item.role == "ids")]
    ids[0, ids.shape[1] // 2] = max(plan.tokenizer.get_vocab(with_added_tokens=False).values())
    try:
        model.run(feed)
    except Exception as error:
        if isinstance(error, EdgeuqError) and error.__cause__ is None:
            raise
        raise EdgeuqError(
            f"The model does not run on {ids.shape[1]} token ids up to {ids.max():,}: "
            f"{first_line(error.__cause__ or error)}. Check that the tokenizer or vocabulary is "
            'the model\'s own; for a model of one length, give "pad_to" in '
            f"{option('--preprocess')}."
        ) from error


def _shortest(model: SourceModel, plan: TextPlan) -> int:
    """A convolution needs as many tokens as its kernel is wide."""
    for tokens in range(1, _LONGEST_MINIMUM):
        try:
            model.run(plan.generate(2, tokens, 0).feed)
        except Exception:
            continue
        return tokens
    return _LONGEST_MINIMUM


def _ignores_padding(model: SourceModel, plan: TextPlan) -> bool:
    short, long = plan.within_limits(6), plan.within_limits(40)
    if short == long or all(item.role != "attention_mask" for item in plan.inputs):
        return False
    alone, padded = (
        model.run(plan.texts_of([short] * 4, width, np.random.default_rng(0)).feed)
        for width in (short, long)
    )
    if alone.shape != padded.shape:
        return False
    return bool(np.abs(alone - padded).max() <= 1e-5 * np.abs(alone).max())


EXPORT = InputExport(TextKeys, _claims, _plan)
