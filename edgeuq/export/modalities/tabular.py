"""Working out the shapes of a model that takes numbers."""

import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError
from edgeuq.export.assumptions import Assumption
from edgeuq.export.examples import EXAMPLE_ROWS, example_arrays
from edgeuq.export.modalities.plan import (
    InputEvidence,
    InputExport,
    InputPlan,
    tensor_input,
    why_it_fails,
)
from edgeuq.export.preprocess_file import ScalingKeys, preprocess_fault
from edgeuq.export.sources.onnx_files import SCIKIT_LEARN
from edgeuq.export.tracing.source_model import Argument
from edgeuq.modalities.modality import ModelInput
from edgeuq.modalities.sources import read_all
from edgeuq.modalities.tabular.preprocessor import NumberPreprocessor, NumberSettings
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.modalities.tabular.values import are_feature_names, column_names
from edgeuq.modalities.tensors import row_width
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions
from edgeuq.tables.columns import LABEL_NAMES, WEAK_LABEL_NAMES, fold

_ROWS_TO_TRACE_WITH = 64


@dataclass(frozen=True, kw_only=True)
class NumberKeys(ScalingKeys):
    features: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.features and len(set(self.features)) < len(self.features):
            raise preprocess_fault(
                "names a feature twice", "Give each column once, in the model's order"
            )


def _plan(given: InputEvidence) -> tuple[InputPlan, Any]:
    model, source, example = given.model, given.source, given.example
    declared = given.declared.read(NumberKeys, "numbers")
    arrays, rows = example_arrays(example), None
    inputs: list[ModelInput]
    if arrays is not None:
        inputs, tables = _inputs_like(model.arguments(), arrays)
        rows = _side_by_side(tables, EXAMPLE_ROWS)
    elif own := example_arrays(source.example):
        inputs = _inputs_like(model.arguments(), own)[0]
    else:
        inputs = _inputs_from_model(model.arguments(), model.first_layer(), declared)
    plan = _plan_numbers(inputs, declared, source.form == SCIKIT_LEARN)
    if rows is None and example is not None:
        reader = cast(NumberReader, plan.modality.reader)
        rows, names = _named_example(example, reader, given.reading)
        if not reader.features and are_feature_names(names, row_width(inputs)):
            named = dataclasses.replace(declared, features=names)
            plan = _plan_numbers(inputs, named, source.form == SCIKIT_LEARN)
            said = _assumption("the example has its columns in the model's order", '"features"')
            plan = dataclasses.replace(plan, assumed=(said, *plan.assumed))

    attempts = [plan.inputs]
    if len(inputs) == 1 and np.dtype(inputs[0].dtype).kind != "f":  # whole numbers, saved as such
        attempts.append((dataclasses.replace(inputs[0], dtype="float32"),))
    for attempt in attempts:
        plan = _with_example(dataclasses.replace(plan, inputs=attempt), rows)
        if (failure := why_it_fails(model, plan)) is None:
            return plan, rows
    shapes = " and ".join(str(list(item.shape[1:])) for item in inputs)
    raise EdgeuqError(
        f"The model does not run on rows of shape {shapes}: {failure}. {_needs_example()}"
    )


def _named_example(
    example: Any, reader: NumberReader, reading: ReadOptions
) -> tuple[Any, tuple[str, ...]]:
    if not isinstance(example, str | os.PathLike):
        return example[:EXAMPLE_ROWS], column_names(example, reader, reading)
    rows = read_all(Path(example), reader, reading, limit=EXAMPLE_ROWS)
    return rows.inputs, rows.columns


def _with_example(plan: InputPlan, rows: Any) -> InputPlan:
    if rows is None:
        return plan
    assert isinstance(plan.settings, NumberSettings)
    prepared = NumberPreprocessor(plan.settings, plan.inputs)(rows)
    return dataclasses.replace(plan, example=prepared.feed(slice(_ROWS_TO_TRACE_WITH)))


def _plan_numbers(
    inputs: Sequence[ModelInput], declared: NumberKeys, is_pipeline: bool
) -> InputPlan:
    width = sum(math.prod(map(int, item.shape[1:])) for item in inputs)
    features = declared.features or ()
    assumed: list[Assumption] = []
    if is_pipeline and not features and 1 < len(inputs) == width:
        features = tuple(item.name for item in inputs)
        assumed.append(_assumption("the columns are named as the graph's inputs", '"features"'))
    if features and len(features) != width:
        raise EdgeuqError(
            f"{option('--preprocess')} names {len(features)} features, but the model takes "
            f"{width} numbers. List the columns that it was trained on, in order."
        )
    mean, std = _per_number(declared, inputs, width).scaling(width, "features")
    if not mean:
        assumed.append(_assumption("rows go in as they are, unscaled", '"mean" and "std"'))
    shape = inputs[0].shape[1:]
    if len(inputs) == 1 and len(shape) == 3 and {shape[0], shape[-1]} & {1, 3}:
        assumed.append(_assumption(f"a row is {list(shape)} numbers, not a picture", '"size"'))
    return InputPlan(
        tuple(inputs),
        NumberSettings(features=features, mean=mean, std=std),
        notes=() if mean or is_pipeline else (_unscaled_note(),),  # a pipeline has its own scaler
        assumed=tuple(assumed),
        unbounded=True,
    )


def _assumption(what: str, keys: str) -> Assumption:
    return Assumption(what, "--preprocess", keys=keys)


def _per_number(declared: NumberKeys, inputs: Sequence[ModelInput], width: int) -> NumberKeys:
    """Spreads a mean and a std for each channel of a window over the whole window."""
    shape = tuple(map(int, inputs[0].shape[1:]))
    if len(inputs) > 1 or len(shape) < 2:
        return declared

    def spread(values: float | tuple[float, ...] | None) -> float | tuple[float, ...] | None:
        if not isinstance(values, tuple) or len(values) in (1, width):
            return values
        if shape.count(len(values)) != 1:
            raise preprocess_fault(
                f"scales {len(values)} channels, which is not the size of exactly one axis of the "
                f"model's rows, {list(shape)}",
                f"Give a mean and a std for each channel, or for each of the {width} numbers",
            )
        along_axis = np.reshape(values, [size if size == len(values) else 1 for size in shape])
        return tuple(np.broadcast_to(along_axis, shape).ravel().tolist())

    return dataclasses.replace(declared, mean=spread(declared.mean), std=spread(declared.std))


def _inputs_like(
    arguments: Sequence[Argument], arrays: dict[str, Array]
) -> tuple[list[ModelInput], list[Array]]:
    """The inputs that an example's arrays fill, by name where the names match, else in order."""
    named = [each for each in arguments if each.name in arrays]
    if not named and len(arrays) > len(arguments):  # as in a data file, `savez(X=X, y=y)`
        labels = LABEL_NAMES | WEAK_LABEL_NAMES
        inputs_only = {name: each for name, each in arrays.items() if fold(name) not in labels}
        arrays = inputs_only or arrays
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
        tensor_input(
            argument, table.shape[1:], "float32" if table.dtype.kind == "f" else table.dtype.name
        )
        for (argument, _), table in zip(pairs, tables, strict=True)
    ]
    return inputs, tables


def _inputs_from_model(
    arguments: Sequence[Argument], first_layer: torch.nn.Module | None, declared: NumberKeys
) -> list[ModelInput]:
    """The inputs as the source declares them, else one row as wide as its first layer."""
    shapes = [each.row_shape for each in arguments]
    if all(shape is not None and None not in shape for shape in shapes):
        return [
            tensor_input(each, cast(tuple[int], each.row_shape), "float32") for each in arguments
        ]
    if sum(each.required for each in arguments) > 1:
        names = ", ".join(each.name for each in arguments if each.required)
        raise EdgeuqError(
            f"The model takes {names}. Add {option('--example', 'FILE.npz')}, with an array for "
            "each."
        )
    if declared.features:
        return [tensor_input(arguments[0], (len(declared.features),), "float32")]
    if isinstance(first_layer, torch.nn.Linear):
        return [tensor_input(arguments[0], (first_layer.in_features,), "float32")]
    if isinstance(first_layer, torch.nn.Embedding | torch.nn.EmbeddingBag):
        raise EdgeuqError(
            "The model starts with an embedding, and its tokenizer is missing. Add "
            f"{option('--tokenizer', 'ID_OR_FILE')}, or {option('--preprocess', 'FILE.json')} "
            'with its "vocabulary". For ids that are not text, add '
            f"{option('--example', 'FILE.npy')}."
        )
    images = f'For image files, add {option("--preprocess", "FILE.json")} with their "size".'
    remedy = (
        f"{_needs_example()} {images}"
        if isinstance(first_layer, torch.nn.Conv2d)
        else _needs_example()
    )
    raise EdgeuqError(f"The shape of the model's input cannot be read from the model. {remedy}")


def _side_by_side(tables: Sequence[Array], limit: int) -> Array:
    return np.hstack([np.reshape(table[:limit], (len(table[:limit]), -1)) for table in tables])


def _needs_example() -> str:
    return (
        f"Add {option('--example', 'FILE.npy')}, with a few rows as the model takes them. For "
        f'audio files, give their "sample_rate" and "seconds" in {option("--preprocess")}.'
    )


def _unscaled_note() -> str:
    return (
        "No scaling is stored, so rows reach the model as they are. If it was trained on "
        f"standardised columns, give their mean and std with {option('--preprocess')}."
    )


EXPORT = InputExport(NumberKeys, lambda given: True, _plan)
