"""Deciding whether a model takes text, images or numbers, from all that the user gave."""

import dataclasses
from typing import Any

import numpy as np
import torch

from edgeuq.bundle import ModelInput, NumberSettings
from edgeuq.errors import EdgeuqError
from edgeuq.export.examples import EXAMPLE_ROWS, example_arrays, example_rows
from edgeuq.export.image_processors import load_image_settings
from edgeuq.export.input_plan import InputPlan
from edgeuq.export.model import SourceModel
from edgeuq.export.preprocess_file import Declared, image_settings, word_tokenizer
from edgeuq.export.sources import Source
from edgeuq.export.tensor_inputs import (
    NEEDS_EXAMPLE,
    inputs_from_model,
    inputs_like,
    plan_images,
    plan_numbers,
    side_by_side,
    why_it_fails,
)
from edgeuq.export.text_inputs import plan_text
from edgeuq.export.tokenizer_files import load_tokenizer, token_limit
from edgeuq.export.torch_model import TorchModel
from edgeuq.runtime.numbers import NumberPreprocessor
from edgeuq.runtime.preprocess import row_spec
from edgeuq.tables import ReadOptions

_ROWS_TO_TRACE_WITH = 64


def plan_inputs(
    model: SourceModel,
    source: Source,
    declared: Declared,
    tokenizer: str | None,
    example: Any,
    reading: ReadOptions,
) -> tuple[InputPlan, Any]:
    """The plan, and the example as rows that the bundle can score, if there are any."""
    names = [argument.name for argument in model.arguments()]
    first_layer = model.first_layer() if isinstance(model, TorchModel) else None
    arrays = example_arrays(example)
    if tokenizer or declared.vocabulary or ("input_ids" in names and source.config is not None):
        plan = _text(model, source, declared, tokenizer)
    elif declared.size is not None:
        declared.refuse_unused("image")
        channels = getattr(first_layer, "in_channels", 3)
        plan = plan_images(model, image_settings(declared, channels))
    elif "pixel_values" in names and source.assets is not None and arrays is None:
        declared.refuse_unused("image")
        plan = plan_images(model, load_image_settings(source.assets))
    else:
        return _numbers(model, source, declared, first_layer, example, reading)
    if example is None or arrays is not None:  # tensors are past the preprocessing, so not rows
        return plan, None
    return plan, example_rows(example, row_spec(plan.settings, plan.inputs), reading)


def _text(model: SourceModel, source: Source, declared: Declared, named: str | None) -> InputPlan:
    declared.refuse_unused("text")
    if named and declared.vocabulary:
        raise EdgeuqError("Give either --tokenizer or a vocabulary in --preprocess, not both.")
    if declared.vocabulary:
        loaded = word_tokenizer(declared)
    elif location := named or source.assets:
        loaded = load_tokenizer(location)
    else:
        raise EdgeuqError(
            f"{source.description} takes text, and its tokenizer is missing. Add --tokenizer "
            "with a hub id, a folder, a tokenizer.json or a vocab.txt."
        )
    if (segments := getattr(source.config, "type_vocab_size", None)) is not None:
        loaded = dataclasses.replace(loaded, has_segments=segments > 1)
    elif source.config is not None:
        loaded = dataclasses.replace(loaded, has_segments=False)
    return plan_text(model, loaded, declared, token_limit(source.module, source.config))


def _numbers(
    model: SourceModel,
    source: Source,
    declared: Declared,
    first_layer: torch.nn.Module | None,
    example: Any,
    reading: ReadOptions,
) -> tuple[InputPlan, Any]:
    declared.refuse_unused("numbers")
    arrays, rows = example_arrays(example), None
    inputs: list[ModelInput]
    if arrays is not None:
        inputs, tables = inputs_like(model.arguments(), arrays)
        rows = side_by_side(tables, EXAMPLE_ROWS)
    elif own := example_arrays(source.example):
        inputs = inputs_like(model.arguments(), own)[0]
    else:
        inputs = inputs_from_model(model.arguments(), first_layer, declared)
    plan = plan_numbers(inputs, declared)
    if rows is None and example is not None:
        rows = example_rows(example, row_spec(plan.settings, plan.inputs), reading)

    attempts = [plan.inputs]
    if len(inputs) == 1 and np.dtype(inputs[0].dtype).kind != "f":  # whole numbers, saved as such
        attempts.append((dataclasses.replace(inputs[0], dtype="float32"),))
    for attempt in attempts:
        plan = _with_example(dataclasses.replace(plan, inputs=attempt), rows)
        if (failure := why_it_fails(model, plan)) is None:
            return plan, rows
    shapes = " and ".join(str(list(item.shape[1:])) for item in inputs)
    raise EdgeuqError(
        f"The model does not run on rows of shape {shapes}: {failure}. {NEEDS_EXAMPLE}"
    )


def _with_example(plan: InputPlan, rows: Any) -> InputPlan:
    if rows is None:
        return plan
    assert isinstance(plan.settings, NumberSettings)
    prepared = NumberPreprocessor(plan.settings, plan.inputs)(rows)
    return dataclasses.replace(plan, example=prepared.feed(slice(_ROWS_TO_TRACE_WITH)))
