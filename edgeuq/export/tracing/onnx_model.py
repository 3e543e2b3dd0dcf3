"""An ONNX source. It takes the same path as a traced one, with ONNX Runtime as its reference."""

import ast
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript.version_converter
from onnx_ir.passes import common as passes

from edgeuq.arrays import Array
from edgeuq.errors import BundleError, EdgeuqError, first_line
from edgeuq.export.assumptions import Assumption
from edgeuq.export.sources.source import StoredLabels
from edgeuq.export.tracing.source_model import Argument, Captured, Feed, WantedOutput
from edgeuq.graph.columns import Encoded, as_texts, columns_of, find_encoded, take_codes
from edgeuq.graph.edit import OPSET, Builder, name_of, operand, prune
from edgeuq.graph.passes.classical import (
    class_names,
    expose_linear_layers,
    is_regressor,
    join_label_scores,
    unzip_scores,
)
from edgeuq.graph.passes.fp16 import to_full_precision
from edgeuq.graph.passes.free_batch import free_batch
from edgeuq.graph.passes.outputs import are_shares, join_outputs
from edgeuq.graph.sites import SCOPE, mark_onnx_dropouts, marked, traced_scope
from edgeuq.graph.storage import save_graph
from edgeuq.modalities.modality import ModelInput
from edgeuq.runtime.devices.discovery import find_device
from edgeuq.runtime.devices.onnx_runner import Tuning
from edgeuq.runtime.devices.session import Session
from edgeuq.spelling import option

_BATCH_SCALED = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_HALF_TOLERANCE = 0.05
_JOINED_LABELS = "edgeuq.multi_label"


class OnnxModel:
    def __init__(self, path: Path, wanted: WantedOutput, scratch: Path) -> None:
        self.assumed: list[Assumption] = []
        self._wanted = wanted
        self._outputs: tuple[str, ...] = ()
        reference = _readable(path)
        classes = class_names(reference.graph)
        self._classes = classes
        names = classes or _names_in_metadata(reference)
        self.labels = StoredLabels(names) if names else None
        self.output_kind = "value" if is_regressor(reference) else None
        if _JOINED_LABELS in reference.meta:
            self.output_kind = "multi-label:probabilities"
        self.trees_take_gaps = reference.producer_name == "CatBoost"  # which sends them one way
        # Rounding to 16 bits would hide a fault of the export, so that form is compared loosely.
        self._in_half = (
            SavedGraph(_readable(path), scratch) if to_full_precision(reference) else None
        )
        self._model = _load(path)
        self.encoded = find_encoded(self._model, scratch)
        _refuse_free_texts(self._model.graph, self.encoded)
        self._saved = SavedGraph(reference, scratch, self.encoded)
        take_codes(self._model.graph, self.encoded)

    def arguments(self) -> list[Argument]:
        return [
            Argument(
                name_of(value),
                dtype=None if value.dtype is None else value.dtype.numpy().name,
                row_shape=None
                if value.shape is None
                else tuple(size if isinstance(size, int) else None for size in value.shape[1:]),
            )
            for value in self._model.graph.inputs
        ]

    def first_layer(self) -> None:
        return None

    def run(self, feed: Feed) -> Array:
        if not self._outputs:
            results = self._all_outputs(feed).items()
            shapes = {name: result.shape for name, result in results if result.dtype.kind == "f"}
            self._outputs = self._wanted.choose(shapes, self.assumed)
        return _side_by_side(self._saved.run(feed, self._outputs))

    def capture(self, inputs: Sequence[ModelInput], feed: Feed) -> Captured:
        scores, graph = self.run(feed), self._model.graph
        if self.output_kind == "multi-label:probabilities":
            _check_own_lists(scores, next(iter(self._all_outputs(feed).values())))
        elif self._classes:
            own = (each for each in self._all_outputs(feed).values() if each.dtype.kind != "f")
            self.assumed += check_own_labels(graph, self._classes, scores, next(own, None))
        if self._in_half is not None:
            _check_against_half(scores, _side_by_side(self._in_half.run(feed, self._outputs)))
        by_name = {value.name: value for value in graph.outputs}
        graph.outputs[:] = [by_name[name] for name in self._outputs]
        if len(self._outputs) > 1:
            join_outputs(graph, list(graph.outputs))
        expose_linear_layers(graph)
        prune(self._model)
        if rows := self._saved.rows:
            doubled = {
                name: array[np.arange(2 * rows) % len(array)] for name, array in feed.items()
            }
            try:
                free_batch(self._model, {name: doubled[name][:rows] for name in feed}, doubled)
            except Exception as error:
                raise EdgeuqError(
                    f"The graph only runs on batches of {rows}, and that size cannot be freed: "
                    f"{first_line(error.__cause__ or error)}. Export it with a free batch size."
                ) from error
            prune(self._model)
        return Captured(self._model)

    def _all_outputs(self, feed: Feed) -> dict[str, Array]:
        names = self._saved.outputs
        return dict(zip(names, self._saved.run(feed, names), strict=True))


def _names_in_metadata(model: ir.Model) -> tuple[str, ...]:
    """Ultralytics writes them as Python prints a dict from each position."""
    with suppress(ValueError, SyntaxError, TypeError, LookupError, RecursionError):
        names = ast.literal_eval(model.metadata_props["names"])
        if isinstance(names, dict | list):
            return tuple(str(names[at]) for at in range(len(names)))
    return ()


def _refuse_free_texts(graph: ir.Graph, encoded: Mapping[int, Encoded]) -> None:
    columns = columns_of(graph.inputs)
    for value in (value for value in graph.inputs if value.dtype == ir.DataType.STRING):
        if not all(at in encoded for at in columns.get(value, [-1])):
            raise EdgeuqError(
                f"The input {value.name!r} takes strings that are not categories from a list, as "
                "a vectorizer of texts does. Convert only the steps after that one."
            )


def _check_own_lists(scores: Array, labels: Array) -> None:
    is_clear = np.abs(scores - 0.5) > 1e-3
    if scores.shape != labels.shape or (labels != (scores > 0.5))[is_clear].any():
        raise EdgeuqError(
            "The model gives several labels a row, but not each as 0 or 1 with its probability, "
            "as a multi-label model must. Export one model for each output."
        )


def _side_by_side(outputs: Sequence[Array]) -> Array:
    return np.column_stack(outputs) if len(outputs) > 1 else outputs[0]


def _check_against_half(full: Array, half: Array) -> None:
    difference = float(np.abs(full - half).max())
    if np.isfinite(half).all() and difference > _HALF_TOLERANCE * max(float(np.abs(full).max()), 1):
        raise EdgeuqError(
            f"In fp32, the outputs of this fp16 graph move by {difference:.2g}, which is more than "
            "rounding. Give the fp32 model that it was made from."
        )


def run_with_masks(model: ir.Model, feed: Feed, masks: Mapping[str, Array], scratch: Path) -> Array:
    """The reference for sites that PyTorch does not have: the whole graph, before any rewrite."""
    model = model.clone()
    build = Builder(model.graph)
    for node, mark in marked(model.graph).items():
        if mark.name in masks:
            build.before = node
            tensor, mask = operand(node, 0), masks[mark.name]
            fitted = build("Slice", mask, [0] * mask.ndim, build("Shape", tensor))
            node.replace_input_with(0, build("Mul", tensor, fitted))
    result: Array = open_graph(model, scratch).run(feed, [name_of(model.graph.outputs[0])])[0]
    return result


def _readable(path: Path) -> ir.Model:
    """The file's graph with its nodes in order, and with dropout off."""
    saved = onnx.load(path, load_external_data=False)
    first = saved.graph.output[0].type.tensor_type
    sizes, is_label = first.shape.dim, first.elem_type in (ir.DataType.INT64, ir.DataType.STRING)
    lists_labels = (
        is_label and len(sizes) == len(saved.graph.output) == 2 and sizes[1].dim_value > 1
    )
    if not any(each.domain in ("", "ai.onnx") for each in saved.opset_import):  # only trees
        saved.opset_import.append(onnx.helper.make_opsetid("", OPSET))
    for described in (*saved.graph.output, *saved.graph.value_info):
        if described.type.sequence_type.elem_type.HasField("map_type"):  # onnx_ir has no maps
            described.ClearField("type")
    model = ir.serde.deserialize_model(saved)
    graph = model.graph
    ir.external_data.set_base_dir(graph, path.parent)
    graph.sort()
    passes.RemoveInitializersFromInputsPass()(model)
    # A pipeline lists the columns that it drops, such as names.
    graph.inputs[:] = [v for v in graph.inputs if v.uses() or v.dtype != ir.DataType.STRING]
    if lists_labels and model.producer_name == "skl2onnx":
        model.meta[_JOINED_LABELS] = True
        join_label_scores(graph)
        prune(model)
    for node in graph:
        if node.op_type == "Dropout":
            node.resize_inputs(min(len(node.inputs), 2))
        for value in node.outputs:
            value.shape = None
    return model


def _load(path: Path) -> ir.Model:
    model = _readable(path)
    to_full_precision(model)
    unzip_scores(model.graph)
    for value in model.graph.inputs:  # many exporters fix the batch size at their example's
        if value.shape is not None:
            value.shape = ir.Shape(["batch", *value.shape[1:]])
    for node in model.graph:
        if node.op_type in _BATCH_SCALED or node.attributes.get_int("training_mode"):
            raise EdgeuqError(
                f"{path.name} has a {node.op_type} node that takes statistics of the whole batch, "
                "so a row's result would depend on its neighbours. Give the float model, exported "
                f"in eval mode; {option('--precision', 'int8')} quantises it safely."
            )
    try:
        passes.InlinePass()(model)
        if model.opset_imports.get("", OPSET) < OPSET:
            onnxscript.version_converter.convert_version(model, OPSET, fallback=True)
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        passes.IdentityEliminationPass()(model)
        passes.NameFixPass()(model)
    except Exception as error:
        raise EdgeuqError(
            f"Cannot bring {path.name} to ONNX opset {OPSET}: {first_line(error)}. "
            "Export it with that opset, or give the PyTorch model."
        ) from error
    for node in model.graph:
        node.metadata_props[SCOPE] = _scope(node)
    mark_onnx_dropouts(model.graph)
    return model


def _scope(node: ir.Node) -> str:
    """PyTorch's older exporter names a node `/layer.0/attention/MatMul`."""
    return traced_scope(node) or ".".join((node.name or "").split("/")[1:-1])


class SavedGraph:
    def __init__(
        self, model: ir.Model, scratch: Path, encoded: Mapping[int, Encoded] | None = None
    ) -> None:
        unzip_scores(model.graph)
        inputs = model.graph.inputs
        self._texts = {
            name_of(value): [encoded[at] for at in own]
            for value, own in columns_of(inputs).items()
            if encoded and value.dtype == ir.DataType.STRING
        }
        self.outputs = [name_of(value) for value in model.graph.outputs]
        self._dtypes = {name_of(each): each.dtype.numpy() for each in inputs if each.dtype}
        first = inputs[0].shape[0] if inputs and inputs[0].shape else None
        # How many rows it takes at once, where that is fixed.
        self.rows: int | None = first if isinstance(first, int) and first > 0 else None
        self._session = open_graph(model, scratch)

    def run(self, feed: Feed, names: Sequence[str]) -> list[Array]:
        count = len(next(iter(feed.values())))
        if self.rows is None and count > 1:
            # Some graphs declare a free batch size, and have a 1 in a Reshape all the same.
            try:
                results = self._run(feed, names)
                if any(each.shape[:1] == (count,) for each in results):
                    return results
            except EdgeuqError:
                self._run({name: array[:1] for name, array in feed.items()}, names)
            self.rows = 1
        size = self.rows or 1
        positions = np.arange(-(-count // size) * size).reshape(-1, size) % count
        parts = [self._run({name: feed[name][rows] for name in feed}, names) for rows in positions]
        return [_joined(each, size)[:count] for each in zip(*parts, strict=True)]

    def _run(self, feed: Feed, names: Sequence[str]) -> list[Array]:
        typed = {
            name: as_texts(array, self._texts[name])
            if name in self._texts
            else array.astype(self._dtypes.get(name, array.dtype))
            for name, array in feed.items()
        }
        return list(map(_as_array, self._session.run(typed, names)))


def open_graph(model: ir.Model, scratch: Path) -> Session:
    path = Path(tempfile.mkdtemp(dir=scratch), "source.onnx")
    save_graph(model, path)
    try:
        return Session(path, find_device("cpu"), tuning=Tuning(optimise=False))
    except BundleError as error:
        raise EdgeuqError(
            f"ONNX Runtime cannot load the model's graph: {first_line(error.__cause__ or error)}. "
            "Its converter may not support such a model; upgrade that, or onnxruntime."
        ) from error


def _joined(parts: Sequence[Array], rows: int) -> Array:
    has_batch_axis = parts[0].shape[:1] == (rows,)
    return np.concatenate(parts) if has_batch_axis else np.stack(parts)


def _as_array(result: Any) -> Array:
    if isinstance(result, np.ndarray):
        return result
    return np.empty(0, object)  # a sequence, which is no candidate for the prediction


def check_own_labels(
    graph: ir.Graph, classes: Sequence[str], scores: Array, labels: Array | None
) -> list[Assumption]:
    """Refuses scores that are neither probabilities nor highest for the graph's own label."""
    scores = scores.reshape(len(scores), -1)
    if scores.shape[1] > 1 and are_shares(scores) and np.allclose(scores.sum(axis=1), 1, atol=1e-3):
        return []
    # Its scores are for pairs of classes, and its label is a vote: a few rows may agree by luck.
    agrees = not any(node.op_type == "SVMClassifier" for node in graph)
    if labels is not None and labels.size == len(scores):
        best = scores.argmax(axis=1) if scores.shape[1] > 1 else (scores[:, 0] > 0).astype(int)
        named = [classes[index] if index < len(classes) else None for index in best]
        agrees &= named == list(map(str, labels.ravel().tolist()))
    if not agrees:
        raise EdgeuqError(
            "The model's scores are not probabilities, and the highest need not be its own label. "
            "Fit it inside scikit-learn's CalibratedClassifierCV, and convert that."
        )
    what = "the scores are not probabilities, and are read as logits"
    return [Assumption(what, "--output-kind")]
