"""PyTorch's tracer takes nine tenths of a tiny model's export. This keeps it from repeating itself.

Everything after the trace, the checks against the source included, runs in full for each export.
"""

import functools
import hashlib

from torch._export import utils
from torch.onnx._internal.exporter._registration import ONNXRegistry

from edgeuq.export.tracing import torch_model
from edgeuq.export.tracing.capture import capture

_MOST_WEIGHTS = 10**6
_graphs = {}


def speed_up_tracing():
    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    torch_model.capture = _capture_once


def _capture_once(module, predict, inputs, example, rates):
    """Only for Transformers' own classes, whose config and weights settle what they compute."""
    is_stock = type(module).__module__.startswith("transformers.models.")
    if not is_stock or module.num_parameters() > _MOST_WEIGHTS:
        return capture(module, predict, inputs, example, rates)
    weights = b"".join(each.numpy().tobytes() for each in module.state_dict().values())
    config = module.config.to_dict() | {"_name_or_path": None}
    outputs = predict.__self__._outputs
    key = repr((module, config, hashlib.sha256(weights).digest(), inputs, outputs, rates))
    if key not in _graphs:
        _graphs[key] = capture(module, predict, inputs, example, rates)
    return _graphs[key].clone()
