"""Writing a graph to a file."""

from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from edgeuq.graph.edit import IR_VERSION

# Weights in a file of their own are mapped rather than parsed: they load faster, the rows of an
# embedding that are never read take no memory, and protobuf's limit of 2 GB does not apply.
_EXTERNAL_FROM_BYTES = 2**23


def save_graph(model: ir.Model, path: Path, *, shared: bool = False) -> None:
    """Weights of any size, or that other graphs will share, go to `NAME.data` beside the file."""
    model = model.clone()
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
