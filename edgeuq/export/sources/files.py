"""What a source's name refers to, on the disk or on the hub, and what its files hold.

A `.pt` can be any of three formats.
"""

import json
import re
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from edgeuq.errors import EdgeuqError, first_line, needs_extra
from edgeuq.export.sources.libraries import explained

Format = Literal["pickle", "safetensors", "torchscript", "pt2", "onnx"]

_MODEL_SUFFIXES = set(".pt .pth .ckpt .bin .safetensors .pt2 .onnx .ts .pkl .joblib .tar".split())
_FILE_SUFFIXES = {*_MODEL_SUFFIXES, ".json", ".txt", ".py"}
# In order: a TorchScript archive holds a data.pkl too.
_ARCHIVE_MARKERS: dict[str, Format] = {
    "archive_format": "pt2",
    "constants.pkl": "torchscript",
    "data.pkl": "pickle",
}
_CONVERTERS = {
    **dict.fromkeys((".ubj", ".json", ".txt"), "XGBoost or LightGBM, convert it with onnxmltools"),
    ".cbm": 'CatBoost, save it with format="onnx"',
    **dict.fromkeys((".h5", ".keras", ".pb", ".tflite"), "TensorFlow, convert it with tf2onnx"),
}
# torch.save's format before version 1.6 opens with this number, pickled.
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


def is_hub_id(name: str) -> bool:
    """Whether to ask the hub for `name`. What looks like a mistyped path is never sent there."""
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        return False
    path = Path(name)
    if Path(path.parts[0]).exists() or path.suffix.lower() in _FILE_SUFFIXES:
        return False
    return "/" in name or not path.suffix


def model_name(path: Path) -> str:
    """Without a model file's suffixes, of which `best.pth.tar` has two and `v1.5` none."""
    return model_name(path.with_suffix("")) if path.suffix.lower() in _MODEL_SUFFIXES else path.name


def is_plain_pickle(path: Path) -> bool:
    """One that torch.save did not write."""
    if path.suffix.lower() not in (".joblib", ".pkl", ".pickle") or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(64)
    return bool(start) and not start.startswith((b"PK", b"version ")) and _LEGACY_MAGIC not in start


def file_format(path: Path) -> Format:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise EdgeuqError(f"{path} is a Git LFS pointer, not the model. Run: git lfs pull")
    if path.suffix.lower() == ".onnx":
        return "onnx"
    if start.startswith(b"PK\x03\x04"):
        return _archive_format(path)
    if _LEGACY_MAGIC in start:
        return "pickle"
    if start[8:9] == b"{":
        return "safetensors"
    raise _foreign(path)


def _archive_format(path: Path) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {PurePosixPath(name).parts[1:] for name in archive.namelist()}
    except zipfile.BadZipFile as error:
        raise EdgeuqError(f"{path} is truncated or damaged. Copy or save it again.") from error
    for marker, found in _ARCHIVE_MARKERS.items():
        if (marker,) in entries:
            return found
    raise _foreign(path)


def _foreign(path: Path) -> EdgeuqError:
    if converter := _CONVERTERS.get(path.suffix.lower()):
        return EdgeuqError(
            f"{path} is not a PyTorch or ONNX file. If it is a model of {converter}, and give the "
            ".onnx file."
        )
    return EdgeuqError(
        f"{path} is {'not a model file' if path.stat().st_size else 'empty'}. Give a file from "
        "torch.save, torch.jit.save or torch.export.save, or a .safetensors or .onnx file."
    )


def find_file(location: str, name: str) -> Path | None:
    """None also where there is no such model, which loading it then reports."""
    if Path(location).is_dir():
        return path if (path := Path(location, name)).is_file() else None
    with needs_extra("export", "Loading a model from the hub"):
        import huggingface_hub as hub
        from huggingface_hub import errors

    try:
        return Path(hub.hf_hub_download(location, name))
    except (
        errors.RemoteEntryNotFoundError,
        errors.RepositoryNotFoundError,
        errors.HFValidationError,
    ):
        return None
    except Exception as error:
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            return None  # a mirror's, which lacks the hub's own error code
        # Offline by choice, the cache is all there is. It also remembers what a model lacks.
        if hub.is_offline_mode() or hub.try_to_load_from_cache(location, name) is not None:
            return None
        raise EdgeuqError(
            f"{location} is not a file or folder here, and the hub did not say whether it has "
            f"{name}: {first_line(error)}. Check the name and the connection, and try again; to "
            "use only what was downloaded before, set HF_HUB_OFFLINE=1."
        ) from error


def read_json(location: str, name: str) -> Any:
    """Empty where there is no such file."""
    if (path := find_file(location, name)) is None:
        return {}
    with explained(f"Cannot read the {name} in {location}", "Save the model again."):
        return json.loads(path.read_bytes())
