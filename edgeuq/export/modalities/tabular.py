"""Working out the shapes of a model that takes numbers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx_ir as ir
import torch

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError, RowError, holding_warnings
from edgeuq.export.assumptions import Assumption
from edgeuq.export.estimator_parity import agreed_gaps, coded_rows
from edgeuq.export.examples import EXAMPLE_ROWS, example_arrays
from edgeuq.export.modalities.plan import (
    InputEvidence,
    InputExport,
    InputPlan,
    tensor_input,
    why_it_fails,
)
from edgeuq.export.preprocess_file import ScalingKeys, preprocess_fault, require_positive
from edgeuq.export.sources.boosters import LIBRARIES
from edgeuq.export.sources.onnx_files import BOOSTED_TREES, SCIKIT_LEARN
from edgeuq.export.tracing.source_model import Argument
from edgeuq.graph.columns import find_gaps
from edgeuq.graph.shapes import Probe
from edgeuq.limits import WIDEST_TABLE
from edgeuq.modalities.modality import ModelInput
from edgeuq.modalities.sources import read_all
from edgeuq.modalities.tabular.cells import Categories, CellRules
from edgeuq.modalities.tabular.npy import name_of_inputs
from edgeuq.modalities.tabular.preprocessor import NumberPreprocessor, NumberSettings
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.modalities.tabular.shapes import RowShape, window_of
from edgeuq.modalities.tabular.values import are_feature_names, column_names, number_rows
from edgeuq.modalities.tensors import row_width
from edgeuq.spelling import option
from edgeuq.tables.columns import LABEL_NAMES, WEAK_LABEL_NAMES, fold

_ROWS_TO_TRACE_WITH = 64


@dataclass(frozen=True, kw_only=True)
class NumberKeys(ScalingKeys):
    features: tuple[str, ...] | None = None
    categories: dict[str, tuple[str | int | float | bool, ...]] | None = None
    window: int | None = None  # its length in samples, where the model does not say

    def __post_init__(self) -> None:
        require_positive(self.window)
        if self.window and not self.features:
            raise preprocess_fault('has a "window" but no channels', 'List them in "features"')
        if self.features and len(set(self.features)) < len(self.features):
            raise preprocess_fault(
                "names a feature twice", "Give each column once, in the model's order"
            )


@dataclass(frozen=True)
class NumberPlan(InputPlan):
    settings: NumberSettings
    given: InputEvidence = field(kw_only=True)
    rows: Array | None = field(default=None, kw_only=True)  # of the example, with any gaps

    def generate(self, rows: int, tokens: int, seed: int, *, ragged: bool = False) -> Probe:
        prepare = NumberPreprocessor(self.settings, self.inputs)
        if not (cells := prepare.reader.cells):
            return super().generate(rows, tokens, seed)
        rng = np.random.default_rng(seed)
        if self.example is None:
            return Probe(rows, 0, prepare.made_up(rows, 0, rng).feed(slice(None)))
        feed = super().generate(rows, tokens, seed).feed
        table = prepare.unscaled(feed)
        for each in cells.categories if len(next(iter(self.example.values()))) == 1 else ():
            table[:, each.column] = rng.choice(each.codes, rows)
        return Probe(
            rows, 0, prepare(CellRules((), cells.gaps).made_up_in(table, rng)).feed(slice(None))
        )

    def with_graph(self, model: ir.Model, scratch: Path) -> "NumberPlan":
        """With the columns that take gaps."""
        if not _is_table(self.inputs):
            return self
        source, estimator = self.given.model, self.given.source.estimator
        is_boosted = source.trees_take_gaps or bool(estimator and estimator.library in LIBRARIES)
        gaps = find_gaps(model, self.generate(1, 0, 0).feed, scratch, trees_take_gaps=is_boosted)
        if estimator:
            prepare = NumberPreprocessor(replace(self.settings, gaps=tuple(gaps)), self.inputs)
            gaps = agreed_gaps(
                estimator,
                gaps,
                prepare.reader,
                lambda rows: source.run(prepare(rows).feed(slice(None))),
            )
        else:
            refusing = {at for at, own in source.encoded.items() if own.is_text and own.gap is None}
            gaps = [at for at in gaps if at not in refusing]
        plan = replace(self, settings=replace(self.settings, gaps=tuple(gaps)))
        if self.rows is not None and not estimator and np.isnan(self.rows).any():
            _read_example(self.given, plan)  # which refuses any other gap, as `score` would
        return plan


def _is_table(inputs: Sequence[ModelInput]) -> bool:
    return all(len(item.shape) <= 2 for item in inputs) and row_width(inputs) <= WIDEST_TABLE


def _plan(given: InputEvidence) -> tuple[InputPlan, Any]:
    model, source, estimator = given.model, given.source, given.source.estimator
    declared = given.declared.read(NumberKeys, "numbers")
    if estimator and estimator.is_named and not declared.features:
        declared = replace(declared, features=estimator.columns)
    arrays = None if estimator else _input_arrays(given)
    if arrays is not None:
        inputs = _inputs_like(model.arguments(), arrays)[0]
    elif own := example_arrays(source.example):
        inputs = _inputs_like(model.arguments(), own)[0]
    else:
        inputs = _inputs_from_model(model.arguments(), model.first_layer(), declared)
    plan, rows = _plan_numbers(given, inputs, declared), None
    if estimator:
        rows = coded_rows(estimator, estimator.example[:EXAMPLE_ROWS], _reader(plan))
    elif given.example is not None:
        try:
            rows, names = _read_example(given, plan)
        except RowError:
            if not _is_table(inputs):
                raise
            every = replace(plan.settings, gaps=tuple(range(row_width(inputs))))
            rows, names = _read_example(given, replace(plan, settings=every))
        if not (plan.settings.features or plan.settings.channels) and are_feature_names(
            names, row_width(inputs)
        ):
            plan = _plan_numbers(given, inputs, replace(declared, features=names))
            said = Assumption("the example has its columns in the model's order", keys='"features"')
            plan = replace(plan, assumed=(said, *plan.assumed))

    attempts = [plan.inputs]
    if len(inputs) == 1 and np.dtype(inputs[0].dtype).kind != "f":  # whole numbers, saved as such
        attempts.append((replace(inputs[0], dtype="float32"),))
    for attempt in attempts:
        plan = _with_example(replace(plan, inputs=attempt), rows)
        if (failure := why_it_fails(model, plan)) is None:
            return plan, rows
    shapes = " and ".join(str(list(item.shape[1:])) for item in inputs)
    raise EdgeuqError(
        f"The model does not run on rows of shape {shapes}: {failure}. {_needs_example()}"
    )


def _reader(plan: NumberPlan) -> NumberReader:
    return cast(NumberReader, plan.modality.reader)


def _input_arrays(given: InputEvidence) -> dict[str, Array] | None:
    """The example, if it is tensors for the model's inputs and not a table of columns."""
    arrays, arguments = example_arrays(given.example), given.model.arguments()
    is_table = given.model.encoded or "categories" in given.declared.values
    if arrays is None or is_table:
        return None
    if len(arrays) <= len(arguments) or any(each.name in arrays for each in arguments):
        return arrays
    if not isinstance(given.example, str | os.PathLike):
        return arrays
    # A data file, as from `savez(X=X, y=y, ids=ids)`.
    labels = LABEL_NAMES | WEAK_LABEL_NAMES
    others = {name: each for name, each in arrays.items() if fold(name) not in labels}
    if len(others) <= len(arguments) or sum(each.required for each in arguments) > 1:
        return others or arrays
    name = name_of_inputs({name: each.shape for name, each in arrays.items()}, RowShape())
    return None if name is None else {name: arrays[name]}


def _read_example(given: InputEvidence, plan: NumberPlan) -> tuple[Array, tuple[str, ...]]:
    """Its rows as `score` would read them, and their columns' names."""
    example, reader, reading = given.example, _reader(plan), given.reading
    is_file, arrays = isinstance(example, str | os.PathLike), _input_arrays(given)
    if arrays is not None and not (
        is_file and len(arrays) < len(example_arrays(example) or ()) - 1
    ):
        tables = _inputs_like(given.model.arguments(), arrays)[1]
        rows, names = _side_by_side(tables, EXAMPLE_ROWS), tuple[str, ...]()
    elif is_file:
        read = read_all(Path(example), reader, reading, labelled=False, limit=EXAMPLE_ROWS)
        rows, names = read.inputs, read.columns
    else:
        some = example if isinstance(example, Mapping) else example[:EXAMPLE_ROWS]
        with holding_warnings():
            rows, names = number_rows(some, reader), column_names(example, reader, reading)
    NumberPreprocessor(plan.settings, _as_floats(plan.inputs))(rows)
    return rows.reshape(len(rows), -1), names


def _as_floats(inputs: Sequence[ModelInput]) -> list[ModelInput]:
    return [replace(item, dtype="float32") for item in inputs]


def _with_example(plan: NumberPlan, rows: Array | None) -> NumberPlan:
    """A trace takes whole rows, so each gap gets a value of its column."""
    if rows is None:
        return plan
    whole = np.array(rows, np.float64)
    for each in plan.settings.categories:
        column = whole[:, each.column]
        column[~np.isin(column, each.codes)] = each.codes[0]
    first = np.nan_to_num(whole[(~np.isnan(whole)).argmax(axis=0), np.arange(whole.shape[1])])
    prepared = NumberPreprocessor(plan.settings, plan.inputs)(
        np.where(np.isnan(whole), first, whole)
    )
    return replace(plan, example=prepared.feed(slice(_ROWS_TO_TRACE_WITH)), rows=rows)


def _plan_numbers(
    given: InputEvidence, inputs: Sequence[ModelInput], declared: NumberKeys
) -> NumberPlan:
    # A pipeline has its own scaler, and trees need none.
    is_pipeline = given.source.form in (SCIKIT_LEARN, BOOSTED_TREES, *LIBRARIES)
    width = row_width(inputs)
    features = declared.features or ()
    assumed: list[Assumption] = []
    if is_pipeline and not features and 1 < len(inputs) == width and not given.source.estimator:
        features = tuple(item.name for item in inputs)
        assumed.append(Assumption("the columns are named as the graph's inputs", keys='"features"'))
    channels: tuple[str, ...] = ()
    if features and len(features) != width:
        if len(inputs) > 1 or not window_of(list(map(int, inputs[0].shape[1:])), features):
            raise EdgeuqError(
                f"{option('--preprocess')} names {len(features)} features, but the model takes "
                f"{width} numbers. List the columns that it was trained on, in order; for windows, "
                "as many channels as exactly one of their two axes has."
            )
        features, channels = (), features
    mean, std = _per_number(declared, inputs, width).scaling(width, "features")
    categories = _categories(given, declared, features)
    if mean and any((mean[each.column], std[each.column]) != (0, 1) for each in categories):
        raise preprocess_fault(
            "scales a column of categories", "Give it a mean of 0 and a std of 1"
        )
    if categories and not _is_table(inputs):
        raise preprocess_fault(
            "has categories, but the model's rows are not flat", "Leave them out"
        )
    if not mean and not given.source.estimator:
        assumed.append(Assumption("rows go in as they are, unscaled", keys='"mean" and "std"'))
    shape = inputs[0].shape[1:]
    if len(inputs) == 1 and len(shape) == 3 and {shape[0], shape[-1]} & {1, 3}:
        assumed.append(Assumption(f"a row is {list(shape)} numbers, not a picture", keys='"size"'))
    if given.source.form == BOOSTED_TREES and not categories:
        assumed.append(Assumption("no column holds the codes of categories", keys='"categories"'))
    return NumberPlan(
        tuple(inputs),
        NumberSettings(
            features=features, mean=mean, std=std, categories=categories, channels=channels
        ),
        notes=() if mean or is_pipeline else (_unscaled_note(),),
        assumed=tuple(assumed),
        unbounded=True,
        given=given,
    )


def _categories(
    given: InputEvidence, declared: NumberKeys, features: Sequence[str]
) -> tuple[Categories, ...]:
    """The graph's own, those that its library codes, and those that the user's code did."""
    found = {
        at: Categories.of(at, own.known, () if own.is_text else own.known)
        for at, own in given.model.encoded.items()
    }
    if estimator := given.source.estimator:
        found |= {each.column: each for each in estimator.categories}
    for name, known in (declared.categories or {}).items():
        if name not in features or (at := features.index(name)) in found:
            raise preprocess_fault(
                f"has categories for {name!r}, which is not in its features, or has its own",
                'List every column in "features", and only those that your code turned into codes '
                'in "categories"',
            )
        found[at] = Categories.of(at, known)
        if not 0 < len(set(found[at].names)) == len(known):
            raise preprocess_fault(f"repeats a category of {name!r}, or has none", "List each once")
    return tuple(found[at] for at in sorted(found))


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

    return replace(declared, mean=spread(declared.mean), std=spread(declared.std))


def _inputs_like(
    arguments: Sequence[Argument], arrays: dict[str, Array]
) -> tuple[list[ModelInput], list[Array]]:
    """The inputs that an example's arrays fill, by name where the names match, else in order."""
    named = [each for each in arguments if each.name in arrays]
    if not named and len(arrays) > len(arguments):  # as in `{"X": X, "y": y}`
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
    if declared.window and declared.features:
        shape = [declared.window, len(declared.features)]  # as a recurrent layer takes it
        is_convolved = isinstance(first_layer, torch.nn.Conv1d | torch.nn.BatchNorm1d)
        return [tensor_input(arguments[0], tuple(shape[:: -1 if is_convolved else 1]), "float32")]
    if (
        declared.features
        and isinstance(first_layer, torch.nn.Conv1d)
        and first_layer.in_channels == len(declared.features)
    ):
        raise preprocess_fault(
            "names the channels, but not how many samples the model takes", 'Add "window"'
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
