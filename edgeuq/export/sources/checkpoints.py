"""From a checkpoint's contents to a module: a whole model, or weights and an architecture."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from edgeuq.errors import EdgeuqError, OptionError
from edgeuq.export.assumptions import Assumption
from edgeuq.export.sources.files import is_hub_id
from edgeuq.export.sources.pretrained import (
    build_classifier,
    describe_module,
    has_config,
    load_config,
)
from edgeuq.export.sources.source import Source, StoredLabels
from edgeuq.export.sources.user_code import build_module, find_factory, model_classes
from edgeuq.export.sources.weights import (
    Weights,
    are_alike,
    listed,
    load_weights,
    other_class_count,
)
from edgeuq.spelling import option

# Where trainers keep the model, when a checkpoint holds other tensors as well.
_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net")
_SETTINGS_KEYS = ("hyper_parameters", "hparams", "args")
_AVERAGED_COUNT = "n_averaged"  # what torch's AveragedModel adds to the weights that it averages

Saved = torch.nn.Module | Weights

_BY_NAME = ("class_to_idx", "label2id", "label_to_idx", "class_indices")
_BY_INDEX = ("idx_to_class", "id2label", "idx_to_label")
_LISTS = ("classes", "class_names", "labels", "label_names")


def load_checkpoint(
    contents: object, path: Path, code: ModuleType | None, model: str | None, key: str | None
) -> Source:
    """`key` chooses among several sets of weights."""
    candidates = _candidates(contents)
    candidates |= _copies_within(candidates)
    chosen = _choose(candidates, key, contents, path)
    found, skeleton = candidates[chosen], candidates.get("model")
    fitting = [k for k in candidates if are_alike(_weights_of(found), _weights_of(candidates[k]))]
    if isinstance(found, Mapping) and isinstance(skeleton, torch.nn.Module):
        # A model saved beside a state_dict is there for its architecture.
        load_weights(skeleton, found, str(path))
        found = skeleton
    settings = _settings_in(contents)
    if isinstance(found, torch.nn.Module) and model is None:
        module, form = found, "pickle"
    else:
        with _suggesting_copies(candidates, chosen):
            module = _module_with(_weights_of(found), settings, path, code, model)
        form = "state-dict"
    source = describe_module(_for_cpu(module), path.name, form, path.parent)
    places = [vars(unwrapped(module)), settings, contents if isinstance(contents, Mapping) else {}]
    source = replace(source, labels=stored_labels(places) or source.labels)
    if key is not None or len(fitting) < 2:
        return source
    what = f"the weights under {chosen!r}, of those that fit: {', '.join(fitting)}"
    return replace(source, assumed=(Assumption(what, "--weights", "KEY"), *source.assumed))


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside DataParallel, DistributedDataParallel or torch.compile."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = getattr(module, "_orig_mod", None)
    return module if compiled is None else unwrapped(compiled)


def _choose(found: Mapping[str, Saved], key: str | None, contents: object, path: Path) -> str:
    if not found:
        raise EdgeuqError(
            f"{path} holds a {type(contents).__name__} with no model or weights in it. "
            "Save the model with torch.save(model.state_dict(), FILE)."
        )
    if key is not None:
        if key not in found:
            keys = listed(filter(None, found), 20)
            remedy = f"Give one of: {keys}" if keys else "It holds one set, so leave that out"
            raise OptionError(f"{path} has nothing under {option('--weights', key)}. {remedy}.")
        return key
    whole = list(_candidates(contents))
    usual = [each for each in _USUAL_KEYS if each in whole]
    if len(whole) > 1 and not usual:
        raise EdgeuqError(
            f"{path} holds several models, under {listed(whole, 20)}. "
            f"Choose one with {option('--weights', 'KEY')}."
        )
    return (usual or whole)[0]


def _weights_of(saved: Saved) -> Weights:
    return saved.state_dict() if isinstance(saved, torch.nn.Module) else saved


def _copies_within(found: Mapping[str, Saved]) -> dict[str, Weights]:
    """Lightning keeps a model and its average in one state_dict, as `model.*` and `ema.*`."""
    copies = {}
    for key, saved in found.items():
        groups: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, tensor in saved.items() if isinstance(saved, Mapping) else ():
            prefix, _, rest = name.partition(".")
            if rest not in ("", _AVERAGED_COUNT):
                groups[f"{key}/{prefix}" if key else prefix][rest] = tensor
        if len(groups) == 2 and are_alike(*groups.values()):
            copies.update(groups)
    return dict(copies)


@contextmanager
def _suggesting_copies(found: Mapping[str, Saved], chosen: str) -> Iterator[None]:
    try:
        yield
    except EdgeuqError as error:
        if not (copies := _copies_within({chosen: found[chosen]})):
            raise
        raise EdgeuqError(
            f"{error} The file holds two sets of like weights, {' and '.join(copies)}; "
            f"{option('--weights', 'KEY')} chooses one."
        ) from error


def _candidates(contents: object, key: str = "") -> dict[str, Saved]:
    """Every model or set of weights in the checkpoint, by its key."""
    if isinstance(contents, torch.nn.Module):
        return {key: contents}
    if not isinstance(contents, Mapping) or not all(isinstance(k, str) for k in contents):
        return {}
    if contents and all(isinstance(value, torch.Tensor) for value in contents.values()):
        return {key: {name: value for name, value in contents.items() if name != _AVERAGED_COUNT}}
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
        if count := other_class_count(module, weights):
            with suppress(EdgeuqError):  # a factory without this argument: the mismatch is told
                module = build_module(factory, model, settings, num_classes=count)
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


def stored_labels(places: Iterable[Mapping[str, Any]]) -> StoredLabels | None:
    """A mapping states the order. A list only suggests it."""
    stored = {key: value for place in places for key, value in place.items()}
    for key in (*_BY_NAME, *_BY_INDEX):
        if isinstance(found := stored.get(key), Mapping) and found:
            pairs = found.items() if key in _BY_INDEX else [(i, n) for n, i in found.items()]
            names = {str(index): name for index, name in pairs}
            if names.keys() == set(map(str, range(len(found)))):
                return StoredLabels(tuple(str(names[str(index)]) for index in range(len(found))))
    for key in _LISTS:
        found = stored.get(key)
        if isinstance(found, list | tuple) and found and all(map(_is_name, found)):
            guess = Assumption(f"the outputs are in the order of the saved {key!r}", "--labels")
            return StoredLabels(tuple(map(str, found)), (guess,))
    return None


def _is_name(value: object) -> bool:
    return isinstance(value, str | Integral)
