"""What a reader without Python must know to feed a packed file. docs/pack.md describes it."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import onnx_ir as ir

from edgeuq.pack.files import FORMAT, FORMAT_VERSION, Targets
from edgeuq.pack.plan import Plan
from edgeuq.runtime.text import TextPreprocessor
from edgeuq.uncertainty.samplers import SAMPLERS


def describe(
    model: ir.Model, plan: Plan, targets: Targets, decisions: Mapping[str, Any]
) -> dict[str, Any]:
    manifest, request = plan.bundle.manifest, plan.request
    preprocess = asdict(manifest.preprocess)
    if targets.tokenizer:
        preprocess["tokenizer"] = targets.tokenizer.name
    sampling, is_random = request.method.sampling, SAMPLERS[request.method.head.sampler].random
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
            "measure": request.measure,
            "calibrated": request.calibrated,
            **decisions,
        },
    }


def tokenizer_file(plan: Plan) -> bytes | None:
    """As `score` sets it up: it cuts long texts, and does not pad."""
    prepare = plan.request.engine.prepare
    return prepare.tokenizer.to_str().encode() if isinstance(prepare, TextPreprocessor) else None


def checksums(targets: Targets, model: bytes, tokenizer: bytes | None) -> dict[str, str]:
    """By file name. They let a reader see that the files are of one pack."""
    files = ((targets.model, model), (targets.tokenizer, tokenizer))
    return {p.name: hashlib.sha256(content).hexdigest() for p, content in files if p and content}


def _described(value: ir.Value) -> dict[str, Any]:
    assert value.dtype is not None and value.shape is not None
    shape = [size if isinstance(size, int) else size.value for size in value.shape]
    return {"name": value.name, "dtype": value.dtype.numpy().name, "shape": shape}
