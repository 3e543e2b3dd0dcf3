"""Choosing the loader for a source."""

import io
from pathlib import Path

import torch

from edgeuq.errors import EdgeuqError
from edgeuq.export.sources.checkpoints import load_checkpoint, unwrapped
from edgeuq.export.sources.formats import file_format, is_hub_id
from edgeuq.export.sources.libraries import explained, quiet
from edgeuq.export.sources.onnx_files import find_graph, load_onnx
from edgeuq.export.sources.pickles import read_pickle
from edgeuq.export.sources.pretrained import describe_module, has_config, load_pretrained
from edgeuq.export.sources.programs import load_program
from edgeuq.export.sources.source import Model, Source
from edgeuq.export.sources.torchscript import load_torchscript
from edgeuq.export.sources.user_code import imported_code
from edgeuq.spelling import option, where_it_arose

_TRANSFORMERS_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def load_source(
    source: Model,
    *,
    code: Path | None = None,
    model: str | None = None,
    trust_pickle: bool = False,
) -> Source:
    """Load a live module, a file, a folder or a hub id.

    `code` is a Python file with the user's classes. `model` gives bare weights an architecture: a
    class or factory, with literal arguments if it needs any, or a hub id or Transformers folder.
    `trust_pickle` lets a file run whatever code it names.
    """
    with quiet():
        if isinstance(source, torch.nn.Module):
            _refuse_model_flag(model, type(source).__name__)
            return _load_live(unwrapped(source))
        path = Path(source).expanduser()
        if path.is_file():
            with explained(f"Cannot load {path}", where_it_arose()):
                return _load_file(path, code, model, trust_pickle)
        if path.is_dir():
            _refuse_model_flag(model, str(path))
            return _load_folder(path)
        if isinstance(source, str) and is_hub_id(source):
            _refuse_model_flag(model, source)
            return load_pretrained(source, source)
    raise EdgeuqError(f"The file or folder {source} does not exist. Check the path.")


def _load_live(module: torch.nn.Module) -> Source:
    if isinstance(module, torch.jit.ScriptModule):
        saved = io.BytesIO()
        torch.jit.save(module, saved)
        return load_torchscript(saved.getvalue(), module.original_name)
    return describe_module(module, type(module).__name__, "module")


def _load_file(path: Path, code: Path | None, model: str | None, trust_pickle: bool) -> Source:
    found = file_format(path)
    if found not in ("pickle", "safetensors"):
        _refuse_model_flag(model, str(path))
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
        return load_checkpoint(contents, path, classes, model)


def _load_folder(folder: Path) -> Source:
    name = folder.resolve().name
    has_weights = any(any(folder.glob(pattern)) for pattern in _TRANSFORMERS_WEIGHTS)
    if has_weights and has_config(folder):
        return load_pretrained(str(folder), name)
    if graph := find_graph(folder):
        return load_onnx(graph, name)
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


def _refuse_model_flag(model: str | None, name: str) -> None:
    if model is not None:
        raise EdgeuqError(
            f"{option('--model')} is for a file of weights, which {name} is not. Leave it out."
        )
