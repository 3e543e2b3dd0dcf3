"""Choosing the loader for a source."""

import io
import os
from dataclasses import replace
from pathlib import Path

import torch

from edgeuq.errors import EdgeuqError, OptionError
from edgeuq.export.sources.adapters import ADAPTER_FILE, load_adapter, merge_adapter
from edgeuq.export.sources.checkpoints import load_checkpoint, stored_labels, unwrapped
from edgeuq.export.sources.files import file_format, find_file, is_hub_id, read_json
from edgeuq.export.sources.libraries import explained, quiet
from edgeuq.export.sources.onnx_files import find_graph, load_onnx
from edgeuq.export.sources.pickles import read_pickle
from edgeuq.export.sources.pretrained import describe_module, has_config, load_pretrained
from edgeuq.export.sources.programs import load_program
from edgeuq.export.sources.setfit import HEAD_FILE, load_setfit
from edgeuq.export.sources.source import Model, Source
from edgeuq.export.sources.torchscript import load_torchscript
from edgeuq.export.sources.user_code import imported_code
from edgeuq.export.sources.vision import TORCHVISION, is_timm_config, load_timm, load_torchvision
from edgeuq.spelling import option, where_it_arose

_TRANSFORMERS_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def load_source(
    source: Model,
    *,
    code: Path | None = None,
    model: str | None = None,
    weights: str | None = None,
    trust_pickle: bool = False,
) -> Source:
    """Load a live module, a file, a folder, a hub id or `torchvision:NAME`.

    `code` is a Python file with the user's classes. `model` gives bare weights an architecture: a
    class or factory, with literal arguments if it needs any, or a hub id or Transformers folder.
    `weights` is a key in a checkpoint. `trust_pickle` lets a file run whatever code it names.
    """
    with quiet():
        if isinstance(source, torch.nn.Module):
            _refuse_flags(type(source).__name__, model, weights)
            return _load_live(unwrapped(source))
        assert isinstance(source, str | os.PathLike)
        path = Path(source).expanduser()
        if path.is_file():
            with explained(f"Cannot load {path}", where_it_arose()):
                return _load_file(path, code, model, weights, trust_pickle)
        if path.is_dir():
            _refuse_flags(str(path), weights=weights)
            name = path.resolve().name
            return _load_of_library(str(path), name, model, trust_pickle) or _load_folder(path)
        if isinstance(source, str) and source.startswith(TORCHVISION):
            _refuse_flags(source, model, weights)
            return load_torchvision(source.removeprefix(TORCHVISION))
        if isinstance(source, str) and is_hub_id(source):
            _refuse_flags(source, weights=weights)
            found = _load_of_library(source, source, model, trust_pickle)
            return found or load_pretrained(source, source)
    raise EdgeuqError(f"The file or folder {source} does not exist. Check the path.")


def _load_live(module: torch.nn.Module) -> Source:
    if isinstance(module, torch.jit.ScriptModule):
        saved = io.BytesIO()
        torch.jit.save(module, saved)
        return load_torchscript(saved.getvalue(), module.original_name)
    if type(module).__module__ == "peft.peft_model":
        return merge_adapter(module, type(module).__name__)
    source = describe_module(module, type(module).__name__, "module")
    return replace(source, labels=stored_labels([vars(module)]) or source.labels)


def _load_file(
    path: Path, code: Path | None, model: str | None, weights: str | None, trust_pickle: bool
) -> Source:
    found = file_format(path)
    if found not in ("pickle", "safetensors"):
        _refuse_flags(str(path), model, weights)
    if found == "onnx":
        return load_onnx(path, path.name)
    if found == "torchscript":
        return load_torchscript(path.read_bytes(), path.name)
    if found == "pt2":
        return load_program(path, trust_pickle=trust_pickle)
    with imported_code(code) as classes:
        if found == "safetensors":
            contents = _read_safetensors(path)
        else:
            with path.open("rb") as file:
                contents = read_pickle(file, str(path), classes, trust=trust_pickle)
        return load_checkpoint(contents, path, classes, model, weights)


def _load_of_library(
    location: str, name: str, model: str | None, trust_pickle: bool
) -> Source | None:
    """A folder or repository of PEFT, timm or SetFit, each known by a file of its own."""
    if find_file(location, ADAPTER_FILE):
        return load_adapter(location, name, model)
    _refuse_flags(location, model)
    if head := find_file(location, HEAD_FILE):
        return load_setfit(location, name, head, trust_pickle=trust_pickle)
    if is_timm_config(read_json(location, "config.json")):
        return load_timm(location, name)
    return None


def _load_folder(folder: Path) -> Source:
    name = folder.resolve().name
    has_weights = any(any(folder.glob(pattern)) for pattern in _TRANSFORMERS_WEIGHTS)
    if has_weights and has_config(folder):
        return load_pretrained(str(folder), name)
    if graph := find_graph(folder):
        return load_onnx(graph, name)
    if (folder / "saved_model.pb").is_file():
        file_format(folder / "saved_model.pb")  # says how to convert it
    lacking = (
        "no model.safetensors or model.onnx" if has_config(folder) else "no model's config.json"
    )
    raise EdgeuqError(
        f"The folder {folder} has {lacking}. Give a folder from save_pretrained or Optimum, "
        "or the model's file itself."
    )


def _read_safetensors(path: Path) -> object:
    from safetensors.torch import load_file

    with explained(f"Cannot read {path}", "It may be truncated: copy or save it again."):
        return load_file(path)


def _refuse_flags(name: str, model: str | None = None, weights: str | None = None) -> None:
    for flag, value in {"--model": model, "--weights": weights}.items():
        if value is not None:
            raise OptionError(
                f"{option(flag)} is for a file of weights, which {name} is not. Leave it out."
            )
