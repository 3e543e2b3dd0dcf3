"""An ONNX source. It takes the same path as a traced one, with ONNX Runtime as its reference."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxscript.version_converter
from onnx_ir.passes import common as passes

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError, first_line
from edgeuq.export.tracing.source_model import Argument, Captured, Feed, WantedOutput
from edgeuq.graph.edit import OPSET, Builder, name_of, operand, prune
from edgeuq.graph.passes.outputs import join_outputs
from edgeuq.graph.sites import SCOPE, mark_onnx_dropouts, marked, traced_scope
from edgeuq.graph.storage import save_graph
from edgeuq.modalities.modality import ModelInput
from edgeuq.runtime.devices.providers import find_device
from edgeuq.runtime.devices.session import Session
from edgeuq.spelling import option

_BATCH_SCALED = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")


class OnnxModel:
    def __init__(self, path: Path, wanted: WantedOutput, scratch: Path) -> None:
        self.notes: list[str] = []
        self._wanted = wanted
        self._outputs: tuple[str, ...] = ()
        self._model = _load(path)
        self._session = _open(_with_dropout_off(ir.load(path)), scratch)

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
            names = [each.name for each in self._session.native.get_outputs()]
            results = zip(names, self._session.run(feed, names), strict=True)
            shapes = {n: r.shape for n, r in results if hasattr(r, "dtype") and r.dtype.kind == "f"}
            self._outputs = self._wanted.choose(shapes, self.notes)
        chosen: list[Array] = self._session.run(feed, self._outputs)
        return np.column_stack(chosen) if len(chosen) > 1 else chosen[0]

    def capture(self, inputs: Sequence[ModelInput], feed: Feed) -> Captured:
        self.run(feed)
        graph = self._model.graph
        by_name = {value.name: value for value in graph.outputs}
        graph.outputs[:] = [by_name[name] for name in self._outputs]
        if len(self._outputs) > 1:
            join_outputs(graph, list(graph.outputs))
        prune(self._model)
        return Captured(self._model)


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
    result: Array = _open(model, scratch).run(feed, [name_of(model.graph.outputs[0])])[0]
    return result


def _open(model: ir.Model, scratch: Path) -> Session:
    path = Path(tempfile.mkdtemp(dir=scratch), "source.onnx")
    save_graph(model, path)
    return Session(path, find_device("cpu"), optimise=False)


def _with_dropout_off(model: ir.Model) -> ir.Model:
    """Also frees the batch size, which many exporters fix at their example's."""
    graph = model.graph
    passes.RemoveInitializersFromInputsPass()(model)
    for node in graph:
        if node.op_type == "Dropout":
            node.resize_inputs(min(len(node.inputs), 2))
        for value in node.outputs:
            value.shape = None
    for value in graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape(["batch", *value.shape[1:]])
    return model


def _load(path: Path) -> ir.Model:
    model = _with_dropout_off(ir.load(path))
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
