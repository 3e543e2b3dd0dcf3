"""Working out how to feed a text model: its tokenizer, its inputs' roles and its lengths."""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from edgeuq.bundle import ModelInput, Role, TextSettings
from edgeuq.errors import EdgeuqError, first_line
from edgeuq.export.input_plan import InputPlan
from edgeuq.export.model import Argument, SourceModel
from edgeuq.export.preprocess_file import Declared
from edgeuq.export.tokenizer_files import LoadedTokenizer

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


def plan_text(
    model: SourceModel, loaded: LoadedTokenizer, declared: Declared, model_limit: int | None
) -> InputPlan:
    limits = [n for n in (model_limit, loaded.max_tokens, declared.max_tokens) if n is not None]
    longest = declared.pad_to or min(limits, default=_UNLIMITED_TOKENS)
    arguments = model.arguments()
    fixed = arguments[0].row_shape[0] if arguments[0].row_shape else None
    settings = TextSettings(
        max_tokens=fixed or longest,
        min_tokens=fixed or declared.pad_to or 1,
        pad_id=loaded.pad_id or 0,
        # Without a separator, the model could not tell where the second text starts.
        pairs=any(loaded.tokenizer.encode("a", "b").special_tokens_mask),
    )
    plan = InputPlan(_inputs(arguments, loaded.has_segments), settings, loaded.tokenizer)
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


def _check_vocabulary(model: SourceModel, plan: InputPlan) -> None:
    """Run the highest id, which the wrong tokenizer would otherwise reach only on the device."""
    assert plan.tokenizer is not None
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
            'the model\'s own; for a model of one length, give "pad_to" in --preprocess.'
        ) from error


def _shortest(model: SourceModel, plan: InputPlan) -> int:
    """A convolution needs as many tokens as its kernel is wide."""
    for tokens in range(1, _LONGEST_MINIMUM):
        try:
            model.run(plan.generate(2, tokens, 0).feed)
        except Exception:
            continue
        return tokens
    return _LONGEST_MINIMUM


def _ignores_padding(model: SourceModel, plan: InputPlan) -> bool:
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
