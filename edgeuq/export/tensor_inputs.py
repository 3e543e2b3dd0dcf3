"""Working out the shapes of a model that takes numbers or images."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from edgeuq.arrays import Array
from edgeuq.bundle import ImageSettings, ModelInput, NumberSettings
from edgeuq.errors import EdgeuqError, first_line
from edgeuq.export.input_plan import InputPlan
from edgeuq.export.model import Argument, SourceModel
from edgeuq.export.preprocess_file import Declared

NEEDS_EXAMPLE = "Add --example FILE.npy, with a few rows as the model takes them."
_DTYPES = ("float32", "float64", "int64", "int32", "uint8", "bool")


def plan_numbers(inputs: Sequence[ModelInput], declared: Declared) -> InputPlan:
    width = sum(math.prod(map(int, item.shape[1:])) for item in inputs)
    features = declared.features or ()
    if features and len(features) != width:
        raise EdgeuqError(
            f"--preprocess names {len(features)} features, but the model takes {width} numbers. "
            "List the columns that it was trained on, in order."
        )
    mean, std = declared.scaling(width, "features")
    return InputPlan(tuple(inputs), NumberSettings(features=features, mean=mean, std=std))


def plan_images(model: SourceModel, settings: ImageSettings) -> InputPlan:
    """A model of small images may take them flat, or without a channel axis."""
    height, width = settings.size
    layouts = [(settings.channels, height, width), (settings.channels * height * width,)]
    layouts += [(height, width)] if settings.channels == 1 else []
    argument = model.arguments()[0]
    plans = [InputPlan((_input(argument, shape, "float32"),), settings) for shape in layouts]
    failures = []
    for plan in plans:
        if (failure := why_it_fails(model, plan)) is None:
            return plan
        failures.append(failure)
    raise EdgeuqError(
        f"The model does not run on images of shape {list(layouts[0])}: {failures[0]}. "
        'Check "size" and "channels" in --preprocess.'
    )


def why_it_fails(model: SourceModel, plan: InputPlan) -> str | None:
    try:
        model.run(plan.generate(2, 0, 0).feed)
    except Exception as error:
        if isinstance(error, EdgeuqError) and error.__cause__ is None:
            raise
        return first_line(error.__cause__ or error)
    return None


def inputs_like(
    arguments: Sequence[Argument], arrays: dict[str, Array]
) -> tuple[list[ModelInput], list[Array]]:
    """The inputs that an example's arrays fill, by name where the names match, else in order."""
    named = [each for each in arguments if each.name in arrays]
    required = [each for each in arguments if each.required]
    if named and all(each in named for each in required):
        pairs = [(each, arrays[each.name]) for each in named]
    elif len(required) <= len(arrays) <= len(arguments):
        pairs = list(zip(arguments, arrays.values(), strict=False))
    else:
        raise EdgeuqError(
            f"The model takes {', '.join(each.name for each in required or arguments)}, but the "
            f"example has {len(arrays)} arrays. Give one per input, named as the inputs are."
        )
    tables = [array for _, array in pairs]
    if len(pairs) == 1 and tables[0].ndim == 1 and pairs[0][0].row_shape != ():
        tables = [tables[0][None]]  # one row, without its batch axis
    if len({table.shape[:1] for table in tables}) > 1 or not all(t.size and t.ndim for t in tables):
        raise EdgeuqError("The example's arrays need the same number of rows, at least one.")
    inputs = [
        _input(
            argument, table.shape[1:], "float32" if table.dtype.kind == "f" else table.dtype.name
        )
        for (argument, _), table in zip(pairs, tables, strict=True)
    ]
    return inputs, tables


def inputs_from_model(
    arguments: Sequence[Argument], first_layer: torch.nn.Module | None, declared: Declared
) -> list[ModelInput]:
    """The inputs as the source declares them, else one row as wide as its first layer."""
    shapes = [each.row_shape for each in arguments]
    if all(shape is not None and None not in shape for shape in shapes):
        return [_input(each, cast(tuple[int], each.row_shape), "float32") for each in arguments]
    if sum(each.required for each in arguments) > 1:
        names = ", ".join(each.name for each in arguments if each.required)
        raise EdgeuqError(
            f"The model takes {names}. Add --example FILE.npz, with an array for each."
        )
    if declared.features:
        return [_input(arguments[0], (len(declared.features),), "float32")]
    if isinstance(first_layer, torch.nn.Linear):
        return [_input(arguments[0], (first_layer.in_features,), "float32")]
    if isinstance(first_layer, torch.nn.Embedding | torch.nn.EmbeddingBag):
        raise EdgeuqError(
            "The model starts with an embedding, and its tokenizer is missing. Add --tokenizer "
            'ID_OR_FILE, or --preprocess FILE.json with its "vocabulary". For ids that are not '
            "text, add --example FILE.npy."
        )
    images = 'For image files, add --preprocess FILE.json with their "size".'
    remedy = (
        f"{NEEDS_EXAMPLE} {images}" if isinstance(first_layer, torch.nn.Conv2d) else NEEDS_EXAMPLE
    )
    raise EdgeuqError(f"The shape of the model's input cannot be read from the model. {remedy}")


def _input(argument: Argument, row_shape: Sequence[int], dtype: str) -> ModelInput:
    dtype = argument.dtype or (dtype if dtype in _DTYPES else "int64")
    if dtype not in _DTYPES:
        raise EdgeuqError(
            f"The input {argument.name!r} is {dtype}. Give a model that takes float32."
        )
    shape = ("batch", *map(int, row_shape))
    return ModelInput(
        name=argument.name, role="values", dtype=cast(Any, dtype), shape=cast(Any, shape)
    )


def side_by_side(tables: Sequence[Array], limit: int) -> Array:
    return np.hstack([np.reshape(table[:limit], (len(table[:limit]), -1)) for table in tables])
