"""The packed model, from the model's own inputs to the result fields."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from edgeuq.errors import OptionError, warn
from edgeuq.graph.edit import IR_VERSION, OPSET, prune
from edgeuq.pack.cascade import JoinedCascade
from edgeuq.pack.joining import JoinedGraph
from edgeuq.pack.nodes.fields import add_outputs
from edgeuq.pack.nodes.noise import mask_bytes
from edgeuq.runtime.engine.staged import StagedEngine, StagedMethod
from edgeuq.runtime.plan import ScorePlan
from edgeuq.spelling import option
from edgeuq.version import VERSION

MAX_FILE_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes
MAX_MASK_BYTES = 2**28
_COARSEST_STEP = 1e-3  # of a float32 output, in units of the target's spread


def assemble(plan: ScorePlan) -> ir.Model:
    _refuse_large_masks(plan)
    inputs = [
        ir.val(item.name, ir.DataType.from_numpy(np.dtype(item.dtype)), item.shape)
        for item in plan.bundle.manifest.inputs
    ]
    graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": OPSET}, name="edgeuq")
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name="edgeuq", producer_version=VERSION)
    if isinstance(plan.engine, StagedEngine) and isinstance(plan.method, StagedMethod):
        draws = JoinedCascade(model, plan.engine, plan.method).cascade_draws()
    else:
        draws = JoinedGraph(model, plan.engine).draws(plan.method, plan.views)
    add_outputs(graph, draws, plan)
    prune(model)
    if plan.bundle.manifest.precision == "int8":
        _keep_sums_apart_from_norms(graph)
    passes.RemoveUnusedOpsetsPass()(model)
    _refuse_large_weights(model)
    _warn_of_float32(model, plan)
    return model


def serialise(model: ir.Model, metadata: Mapping[str, str]) -> bytes:
    model.metadata_props.update(metadata)
    ir.external_data.load_to_model(model)
    content: bytes = ir.to_proto(model).SerializeToString()
    return content


def _keep_sums_apart_from_norms(graph: ir.Graph) -> None:
    """`score` turns off the fusion of Add and LayerNormalization, and a reader may set no option.

    The fused operator rounds differently, which int8 magnifies to 1e-2. Sum is not fused.
    """
    for node in graph.all_nodes():
        users = (user.op_type for user in node.outputs[0].consumers())
        if node.op_type == "Add" and "LayerNormalization" in users:
            node.op_type = "Sum"


def _refuse_large_masks(plan: ScorePlan) -> None:
    method, max_tokens = plan.method, plan.engine.modality.lengths.most
    if (size := mask_bytes(method, max_tokens)) > MAX_MASK_BYTES:
        texts = f" for texts of up to {max_tokens:,} tokens" if max_tokens else ""
        shorter = ' or a lower "max_tokens" in --preprocess' if max_tokens else ""
        raise OptionError(
            f"Cannot pack dropout masks of over {MAX_MASK_BYTES / 1000000.0:,.0f} MB: these take "
            f"{size / 1000000.0:,.0f} MB{texts}. Lower {option('--k')}, or export again with "
            f"{option('--sample', 'head')}{shorter}."
        )


def _refuse_large_weights(model: ir.Model) -> None:
    tensors = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    if (size := sum(each.nbytes for each in tensors if each is not None)) > MAX_FILE_BYTES:
        raise OptionError(
            "Cannot pack a model of over 2 GB, the limit of one ONNX file: this one takes "
            f"{size / 1000000000.0:.2f} GB. Export it with {option('--precision', 'int8')}, or "
            "pack fewer members."
        )


def _warn_of_float32(model: ir.Model, plan: ScorePlan) -> None:
    values = ir.convenience.create_value_mapping(model.graph).values()
    if any(value.dtype == ir.DataType.DOUBLE for value in values):
        warn(
            "The model itself uses float64, for which browsers and phones lack many operators. "
            "If the file does not load there, export the model in float32."
        )
    output = plan.method.head.output
    step = float(np.spacing(np.float32(abs(output.target_mean))))
    if step > _COARSEST_STEP * output.target_std:
        warn(
            f"Outputs are float32, which rounds values near {output.target_mean:g} to steps of "
            f"{step:.2g}. For finer ones, export without the target's mean and add it yourself."
        )
