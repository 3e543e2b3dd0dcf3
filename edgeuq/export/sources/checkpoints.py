"""From a checkpoint's contents to a module: a whole model, or weights and an architecture."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from edgeuq.errors import EdgeuqError
from edgeuq.export.sources.formats import is_hub_id
from edgeuq.export.sources.pretrained import (
    build_classifier,
    describe_module,
    has_config,
    load_config,
)
from edgeuq.export.sources.source import Source
from edgeuq.export.sources.user_code import build_module, find_factory, model_classes
from edgeuq.export.sources.weights import Weights, listed, load_weights
from edgeuq.spelling import option

# Where trainers keep the model, when a checkpoint holds other tensors as well.
_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net")
_SETTINGS_KEYS = ("hyper_parameters", "hparams", "args")


def load_checkpoint(
    contents: object, path: Path, code: ModuleType | None, model: str | None
) -> Source:
    found = _model_in(contents, path)
    if isinstance(found, torch.nn.Module) and model is None:
        return describe_module(_for_cpu(found), path.name, "pickle", path.parent)
    weights = found.state_dict() if isinstance(found, torch.nn.Module) else found
    module = _module_with(weights, _settings_in(contents), path, code, model)
    return describe_module(_for_cpu(module), path.name, "state-dict", path.parent)


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside DataParallel, DistributedDataParallel or torch.compile."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = getattr(module, "_orig_mod", None)
    return module if compiled is None else unwrapped(compiled)


def _model_in(contents: object, path: Path) -> torch.nn.Module | Weights:
    found = _candidates(contents)
    usual = [key for key in _USUAL_KEYS if key in found]
    if len(found) > 1 and not usual:
        raise EdgeuqError(
            f"{path} holds several models, under {listed(found)}. "
            "Save the one that you want in a file of its own."
        )
    if not found:
        raise EdgeuqError(
            f"{path} holds a {type(contents).__name__} with no model or weights in it. "
            "Save the model with torch.save(model.state_dict(), FILE)."
        )
    chosen, skeleton = found[(usual or list(found))[0]], found.get("model")
    if isinstance(chosen, Mapping) and isinstance(skeleton, torch.nn.Module):
        # A model saved beside a state_dict is there for its architecture.
        load_weights(skeleton, chosen, str(path))
        return skeleton
    return chosen


def _candidates(contents: object, key: str = "") -> dict[str, torch.nn.Module | Weights]:
    """Every model or set of weights in the checkpoint, by its key."""
    if isinstance(contents, torch.nn.Module):
        return {key: contents}
    if not isinstance(contents, Mapping) or not all(isinstance(k, str) for k in contents):
        return {}
    if contents and all(isinstance(value, torch.Tensor) for value in contents.values()):
        return {key: contents}
    return {
        inner_key: found
        for name, value in contents.items()
        for inner_key, found in _candidates(value, f"{key}/{name}" if key else name).items()
    }


def _settings_in(contents: object) -> dict[str, Any]:
    """The hyperparameters that a trainer saved, which its model's constructor may need."""
    for key in _SETTINGS_KEYS:
        settings = contents.get(key) if isinstance(contents, Mapping) else None
        if isinstance(settings, Namespace | SimpleNamespace):
            return {key: settings} | vars(settings)
        if isinstance(settings, Mapping):
            return {key: settings, **settings}
    return {}


def _module_with(
    weights: Weights,
    settings: dict[str, Any],
    path: Path,
    code: ModuleType | None,
    model: str | None,
) -> torch.nn.Module:
    classes = model_classes(code) if code else []
    if model is None and len(classes) == 1:
        model = classes[0]
    if model is None:
        if code is None and has_config(path.parent):
            return build_classifier(str(path.parent), weights, str(path))
        raise _no_architecture(f"{path} holds weights, but not the model that they fit", classes)
    if factory := find_factory(model, code):
        if has_config(path.parent):
            settings = {"config": load_config(str(path.parent))} | settings
        module = build_module(factory, model, settings)
        load_weights(module, weights, str(path))
        return module
    # Hub ids are not written like class names, and a mistyped class should not be sent there.
    is_class_name = "/" not in model and (code is not None or model[:1].isupper())
    if has_config(Path(model)) or (is_hub_id(model) and not is_class_name):
        return build_classifier(model, weights, str(path))
    raise _no_architecture(
        f"{option('--model', model)} is not a known class, function or folder", classes
    )


def _no_architecture(cause: str, classes: list[str]) -> EdgeuqError:
    if classes:
        return EdgeuqError(
            f"{cause}. Add {option('--model', 'CLASS')}, with one of: {listed(classes)}."
        )
    return EdgeuqError(
        f"{cause}. Add {option('--code', 'FILE.py')} {option('--model', 'CLASS_OR_FACTORY')}; for "
        f"a Transformers model, add {option('--model', 'HUB_ID')} or put its config.json beside "
        "the file."
    )


def _for_cpu(module: torch.nn.Module) -> torch.nn.Module:
    module = unwrapped(module)
    for name, child in module.named_children():
        setattr(module, name, _for_cpu(child))
    config: Any = getattr(module, "config", None)
    # Any other kind of attention needs a GPU, or a kernel fetched from the hub.
    if getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa"):
        config._attn_implementation = "eager"
    return module.float().cpu().eval()
