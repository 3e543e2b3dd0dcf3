"""Tracing a PyTorch model into an ONNX graph in which its dropout sites are still marked."""

import contextlib
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from edgeuq.errors import EdgeuqError, first_line
from edgeuq.export.tracing.dropout_calls import Call, intercept_dropout
from edgeuq.export.tracing.recurrent import Unpacked, trace_recurrent_layers_whole
from edgeuq.export.tracing.whole_pooling import WholePooling
from edgeuq.graph.edit import OPSET
from edgeuq.graph.sites import SCOPE, Mark, set_mark, traced_scope
from edgeuq.modalities.modality import ModelInput
from edgeuq.spelling import where_it_arose

Predict = Callable[[torch.nn.Module, Mapping[str, torch.Tensor]], torch.Tensor]

_DOMAIN = "edgeuq"


class _Traced(torch.nn.Module):
    """Gives the tracer positional tensors in, and one tensor out."""

    def __init__(
        self, model: torch.nn.Module, predict: Predict, names: list[str], rates: Mapping[str, float]
    ) -> None:
        super().__init__()
        self.model = model
        self._predict = predict
        self._names = names
        self._rates = rates
        is_recurrent = any(isinstance(each, torch.nn.RNNBase) for each in model.modules())
        self._packing = Unpacked if is_recurrent else contextlib.nullcontext

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        with self._packing(), WholePooling(), intercept_dropout(self.model, self._mark):
            return self._predict(self.model, dict(zip(self._names, tensors, strict=True)))

    def _mark(self, call: Call, tensor: torch.Tensor) -> torch.Tensor | None:
        if call.name not in self._rates:
            return None
        attributes: dict[str, Any] = {"site": call.name, "channels": int(call.kind == "channels")}
        return torch.onnx.ops.symbolic(
            f"{_DOMAIN}::Site",
            [tensor],
            attributes,
            dtype=tensor.dtype,
            shape=tensor.shape,
            version=1,
        )


def capture(
    spare_copy: torch.nn.Module,
    predict: Predict,
    inputs: Sequence[ModelInput],
    example: Mapping[str, torch.Tensor],
    rates: Mapping[str, float],
) -> ir.Model:
    trace_recurrent_layers_whole(spare_copy)
    names = [item.name for item in inputs]
    free = torch.export.Dim.AUTO
    axes = tuple(
        {i: free for i, n in enumerate(item.shape) if isinstance(n, str)} for item in inputs
    )
    try:
        # A failed trace prints the whole partial graph.
        with torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):
            program = torch.export.export(
                _Traced(spare_copy, predict, names, rates).eval(),
                tuple(example.values()),
                dynamic_shapes=(axes,),
                strict=False,
            )
            exported = torch.onnx.export(
                program, input_names=names, opset_version=OPSET, verbose=False
            )
    except Exception as error:
        cause = error.__cause__ if isinstance(error, torch.onnx.OnnxExporterError) else None
        raise EdgeuqError(
            f"PyTorch cannot trace this model: {first_line(cause or error)}. Its forward must not "
            f"branch on a tensor's values or leave PyTorch. {where_it_arose()}"
        ) from error
    assert exported is not None
    model: ir.Model = exported.model
    _mark_sites(model, rates)
    _lay_out_weights(model)
    return model


def _mark_sites(model: ir.Model, rates: Mapping[str, float]) -> None:
    for node in model.graph:
        node.metadata_props[SCOPE] = traced_scope(node).removeprefix("model").lstrip(".")
        if node.domain == _DOMAIN:
            name = node.attributes["site"].as_string()
            set_mark(node, Mark(name, rates[name], bool(node.attributes["channels"].as_int())))
    model.opset_imports.pop(_DOMAIN, None)


def _lay_out_weights(model: ir.Model) -> None:
    """A transposed weight is a view, which each save would write one number at a time."""
    for value in model.graph.initializers.values():
        raw = getattr(value.const_value, "raw", None)
        if isinstance(raw, np.ndarray) and not raw.flags.c_contiguous:
            value.const_value = ir.tensor(np.ascontiguousarray(raw), name=value.name)
