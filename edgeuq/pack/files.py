"""The packed file and those beside it: their names, what they may replace, and writing them."""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from edgeuq.atomic import atomic_file, partial_files, sole_writer
from edgeuq.bundle import Bundle
from edgeuq.errors import EdgeuqError
from edgeuq.limits import MAX_MANIFEST_BYTES

FORMAT, FORMAT_VERSION = "edgeuq-pack", 1
SETTINGS_KEY = "edgeuq"  # of the model's metadata


@dataclass(frozen=True)
class Targets:
    model: Path
    settings: Path
    companions: dict[str, Path]  # the modality's files, by the setting that names each


def find_targets(model: Path, bundle: Bundle, *, force: bool) -> Targets:
    """Refuses what is in the way. Even with `force`, only an earlier pack's files are replaced."""
    if model.suffix != ".onnx":
        raise EdgeuqError(f"Cannot pack to {model}. Give -o a name that ends in .onnx.")
    if model.resolve().is_relative_to(bundle.folder.resolve()):
        raise EdgeuqError(f"{model} lies inside the bundle. Name a file outside it with -o.")
    if not model.parent.is_dir():
        raise EdgeuqError(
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
            raise EdgeuqError(
                f"{path} exists, and `edgeuq pack` did not write it. Move it, or give -o another "
                "name."
            )
    if existing and not force:
        raise EdgeuqError(
            f"{existing[0]} exists. Replace it with --force, or give -o another name."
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
