"""An ONNX source. It takes the same path as a traced one, with ONNX Runtime as its reference."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript.version_converter
from onnx_ir.passes import common as passes

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError, first_line
from edgeuq.export.checking.own_labels import check_own_labels
from edgeuq.export.planning.assumptions import Assumption
from edgeuq.export.sources.source import StoredLabels
from edgeuq.export.tracing.onnx_reference import SavedGraph, open_graph
from edgeuq.export.tracing.source_model import Argument, Captured, Feed, WantedOutput
from edgeuq.graph.edit import OPSET, Builder, name_of, operand, prune
from edgeuq.graph.passes.classical import class_names, expose_linear_layers, unzip_scores
from edgeuq.graph.passes.free_batch import free_batch
from edgeuq.graph.passes.full_precision import to_full_precision
from edgeuq.graph.passes.outputs import join_outputs
from edgeuq.graph.sites import SCOPE, mark_onnx_dropouts, marked, traced_scope
from edgeuq.modalities.modality import ModelInput
from edgeuq.spelling import option

_BATCH_SCALED = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_HALF_TOLERANCE = 0.05


class OnnxModel:
    def __init__(self, path: Path, wanted: WantedOutput, scratch: Path) -> None:
        self.notes: list[str] = []
        self.assumed: list[Assumption] = []
        self._wanted = wanted
        self._outputs: tuple[str, ...] = ()
        reference = _readable(path)
        classes = class_names(reference.graph)
        self.labels = StoredLabels(classes) if classes else None
        # Rounding to 16 bits would hide a fault of the export, so that form is compared loosely.
        self._in_half = (
            SavedGraph(_readable(path), scratch) if to_full_precision(reference) else None
        )
        self._saved = SavedGraph(reference, scratch)
        self._model = _load(path)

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
        if self.labels is not None:
            own = (each for each in self._all_outputs(feed).values() if each.dtype.kind != "f")
            self.assumed += check_own_labels(graph, self.labels.names, scores, next(own, None))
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
    for described in (*saved.graph.output, *saved.graph.value_info):
        if described.type.sequence_type.elem_type.HasField("map_type"):  # onnx_ir has no maps
            described.ClearField("type")
    model = ir.serde.deserialize_model(saved)
    graph = model.graph
    ir.external_data.set_base_dir(graph, path.parent)
    graph.sort()
    passes.RemoveInitializersFromInputsPass()(model)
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
