"""The packed file and those beside it: their names and contents, and writing them safely."""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from edgeuq.atomic import atomic_file, partial_files, sole_writer
from edgeuq.bundle import Bundle
from edgeuq.errors import OptionError
from edgeuq.limits import MAX_MANIFEST_BYTES
from edgeuq.runtime.plan import ScorePlan
from edgeuq.spelling import option
from edgeuq.uncertainty.limits import REASONS
from edgeuq.uncertainty.samplers import SAMPLERS

FORMAT = "edgeuq-pack"
FORMAT_VERSION = 2  # a pack's own: its readers are users' programs, which know nothing of bundles
SETTINGS_KEY = "edgeuq"  # of the model's metadata


@dataclass(frozen=True)
class Targets:
    model: Path
    settings: Path
    companions: dict[str, Path]  # the modality's files, by the setting that names each


def find_targets(model: Path, bundle: Bundle, *, force: bool) -> Targets:
    """Refuses what is in the way. Even with `force`, only an earlier pack's files are replaced."""
    if model.suffix != ".onnx":
        raise OptionError(f"Cannot pack to {model}. Give {option('-o')} a name that ends in .onnx.")
    if model.resolve().is_relative_to(bundle.folder.resolve()):
        raise OptionError(
            f"{model} lies inside the bundle. Name a file outside it with {option('-o')}."
        )
    if not model.parent.is_dir():
        raise OptionError(
            f"Cannot write {model}: there is no folder {model.parent}. Make it first."
        )
    settings = model.with_suffix(".settings.json")
    companions = {
        setting: model.with_suffix(f".{setting}{Path(file).suffix}")
        for setting, file in bundle.manifest.modality.files.items()
    }
    existing = [path for path in (model, settings, *companions.values()) if path.exists()]
    for path in existing:
        ours = _is_packed_model(path) if path == model else _are_our_settings(settings)
        if not (ours and path.is_file()):
            raise OptionError(
                f"{path} exists, and `edgeuq pack` did not write it. Move it, or give "
                f"{option('-o')} another name."
            )
    if existing and not force:
        raise OptionError(
            f"{existing[0]} exists. Replace it with {option('--force')}, or give {option('-o')} "
            "another name."
        )
    return Targets(model, settings, companions)


def write_files(model: Path, files: Mapping[Path, bytes]) -> None:
    """All are written in full before any takes its name, and the first takes its name last."""
    with sole_writer(model), ExitStack() as stack:
        ours = tuple(f".{path.name}." for path in files)
        for left_by_a_crash in partial_files(model.parent):
            if left_by_a_crash.name.startswith(ours):
                left_by_a_crash.unlink()
        for path, content in files.items():
            stream = stack.enter_context(atomic_file(path))
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())


def _is_packed_model(path: Path) -> bool:
    try:
        stored = onnx.load_model_from_string(path.read_bytes() if path.is_file() else b"")
    except (OSError, DecodeError):
        return False
    return any(entry.key == SETTINGS_KEY for entry in stored.metadata_props)


def _are_our_settings(path: Path) -> bool:
    try:
        readable = path.is_file() and path.stat().st_size <= MAX_MANIFEST_BYTES
        stored = json.loads(path.read_bytes()) if readable else None
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(stored, dict) and stored.get("format") == FORMAT


def describe(model: ir.Model, plan: ScorePlan, targets: Targets) -> dict[str, Any]:
    """What a reader without Python must know to feed the file. docs/pack.md describes it."""
    manifest, options = plan.bundle.manifest, plan.options
    preprocess = msgspec.to_builtins(manifest.settings)
    preprocess |= {setting: path.name for setting, path in targets.companions.items()}
    sampling, is_random = plan.method.sampling, SAMPLERS[plan.method.head.sampler].random
    misses = plan.deferral.miss_limits if plan.deferral else {}
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "model": targets.model.name,
        **plan.origin,
        "precision": manifest.precision,
        "labels": manifest.labels,
        **({"defer_reasons": REASONS} if plan.deferral else {}),
        **({"defer_cut_rows": True} if plan.deferral and plan.deferral.defers_cut else {}),
        "inputs": [asdict(item) for item in manifest.inputs],
        "outputs": [_described(value) for value in model.graph.outputs],
        "preprocess": preprocess,
        "scoring": {
            "method": sampling.method,
            "k": int(sampling.k) if is_random else None,
            "seed": int(sampling.seed) if is_random else None,
            "dropout_rate": sampling.dropout_rate and float(sampling.dropout_rate),
            "early_exit": sampling.early_exit,
            "measure": plan.measure,
            "calibrated": plan.calibrated,
            "coverage": options.coverage and float(options.coverage),
            "keep_top": bool(options.keep_top),
            "max_error": options.max_error and float(options.max_error),
            "max_miss": {manifest.labels[label]: limit for label, limit in misses.items()} or None,
            "max_novelty": options.max_novelty and float(options.max_novelty),
            "max_width": dict(widths) if isinstance(widths := options.max_width, tuple) else widths,
        },
    }


def _described(value: ir.Value) -> dict[str, Any]:
    assert value.dtype is not None and value.shape is not None
    shape = [size if isinstance(size, int) else size.value for size in value.shape]
    return {"name": value.name, "dtype": value.dtype.numpy().name, "shape": shape}
