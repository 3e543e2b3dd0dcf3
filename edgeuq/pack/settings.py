"""What a reader without Python must know to feed a packed file. docs/pack.md describes it."""

from dataclasses import asdict
from typing import Any

import onnx_ir as ir

from edgeuq.pack.files import FORMAT, FORMAT_VERSION, Targets
from edgeuq.runtime.plan import ScorePlan
from edgeuq.uncertainty.samplers import SAMPLERS


def describe(model: ir.Model, plan: ScorePlan, targets: Targets) -> dict[str, Any]:
    manifest, options = plan.bundle.manifest, plan.options
    preprocess = asdict(manifest.preprocess)
    preprocess |= {setting: path.name for setting, path in targets.companions.items()}
    sampling, is_random = plan.method.sampling, SAMPLERS[plan.method.head.sampler].random
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "model": targets.model.name,
        "precision": manifest.precision,
        "labels": manifest.labels,
        "inputs": [asdict(item) for item in manifest.inputs],
        "outputs": [_described(value) for value in model.graph.outputs],
        "preprocess": preprocess,
        "scoring": {
            "method": sampling.method,
            "k": int(sampling.k) if is_random else None,
            "seed": int(sampling.seed) if is_random else None,
            "dropout_rate": sampling.dropout_rate and float(sampling.dropout_rate),
            "measure": plan.measure,
            "calibrated": plan.calibrated,
            "coverage": options.coverage and float(options.coverage),
            "keep_top": bool(options.keep_top),
            "max_error": options.max_error and float(options.max_error),
        },
    }


def _described(value: ir.Value) -> dict[str, Any]:
    assert value.dtype is not None and value.shape is not None
    shape = [size if isinstance(size, int) else size.value for size in value.shape]
    return {"name": value.name, "dtype": value.dtype.numpy().name, "shape": shape}
