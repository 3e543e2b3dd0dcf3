"""Writing a graph to a file, and reading one of a bundle."""

from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from edgeuq.bundle import StoredGraph
from edgeuq.graph.edit import IR_VERSION
from edgeuq.graph.int8.signs import settle_signs

# Weights in a file of their own are mapped rather than parsed: they load faster, the rows of an
# embedding that are never read take no memory, and protobuf's limit of 2 GB does not apply.
_EXTERNAL_FROM_BYTES = 2**23


def save_graph(model: ir.Model, path: Path, *, shared: bool = False) -> None:
    """Weights of 8 MB or more, or that other graphs share, go to `NAME.data` beside the file."""
    model = model.clone()
    settle_signs(model.graph)
    passes.ClearMetadataAndDocStringPass()(model)  # tracebacks hold the exporter's paths
    passes.RemoveUnusedOpsetsPass()(model)
    for value in ir.convenience.create_value_mapping(model.graph).values():
        value.metadata_props.clear()
    model.ir_version = max(model.ir_version, IR_VERSION)
    weights = [value.const_value for value in model.graph.initializers.values()]
    if shared or sum(each.nbytes for each in weights if each is not None) >= _EXTERNAL_FROM_BYTES:
        ir.save(model, path, external_data=f"{path.name}.data", size_threshold_bytes=1024)
    else:
        ir.external_data.load_to_model(model)
        ir.save(model, path)


def load_graph(stored: StoredGraph) -> ir.Model:
    model = ir.serde.deserialize_model(onnx.load_from_string(stored.content))
    folder = stored.weights.folder
    for value in (each for graph in model.graphs() for each in graph.initializers.values()):
        if not isinstance(weight := value.const_value, ir.ExternalTensor):
            continue
        if folder:
            weight.base_dir = folder
        else:
            start = weight.offset or 0
            raw = stored.weights.contents[str(weight.location)][start : start + weight.nbytes]
            proto = onnx.TensorProto(
                data_type=weight.dtype, dims=weight.shape.numpy(), raw_data=raw
            )
            value.const_value = ir.serde.TensorProtoTensor(proto)
            value.const_value.name = weight.name
    return model
