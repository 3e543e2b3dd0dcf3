"""timm and torchvision classifiers, with the transforms and labels that their libraries keep."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from edgeuq.errors import EdgeuqError
from edgeuq.export.assumptions import Assumption
from edgeuq.export.sources.libraries import explained, needs_package
from edgeuq.export.sources.source import OwnTransform, Source, StoredLabels
from edgeuq.export.sources.unsupported import untrained_classifier
from edgeuq.export.sources.weights import listed

TORCHVISION = "torchvision:"
_PICTURE_KEYS = '"size", "resize", "mean" and "std"'


def is_timm_config(config: Any) -> bool:
    keys = set(config) if isinstance(config, dict) else set()
    return "architecture" in keys and bool(keys & {"pretrained_cfg", "crop_pct"})


def load_timm(location: str, description: str) -> Source:
    with needs_package("timm", "A timm model"):
        import timm

    prefix = "local-dir" if Path(location).is_dir() else "hf-hub"
    with explained(f"Cannot load {location} with timm", "Check its files, or upgrade timm."):
        module = timm.create_model(f"{prefix}:{location}", pretrained=True).eval()
    if not module.num_classes:
        raise untrained_classifier(description, "is a bare encoder")
    source = Source(description=description, form="timm", module=module)
    labels = _timm_labels(module) or _imagenet_labels(module)
    return replace(source, transform=OwnTransform(_timm_transform(module)), labels=labels)


def load_torchvision(name: str) -> Source:
    """`name` is `resnet50`, or `resnet50.IMAGENET1K_V1`."""
    with needs_package("torchvision", "A torchvision model"):
        from torchvision import models

    architecture, _, chosen = name.partition(".")
    if architecture not in (known := models.list_models(models)):
        alike = [each for each in known if each[:3] == architecture[:3]] or known
        raise EdgeuqError(
            f"torchvision has no classifier {architecture!r}. Use one such as {listed(alike)}."
        )
    published = models.get_model_weights(architecture).__members__
    if (weights := published.get(chosen or "DEFAULT")) is None:
        raise EdgeuqError(f"{architecture} has no weights {chosen!r}. Use {listed(published)}.")
    with explained(f"Cannot fetch the weights of {name}", "Check the connection."):
        module = models.get_model(architecture, weights=weights).eval()
    return Source(
        description=f"{TORCHVISION}{architecture}.{weights.name}",
        form="torchvision",
        module=module,
        transform=OwnTransform(weights.transforms()),
        labels=StoredLabels(tuple(weights.meta["categories"])),
    )


def with_library_defaults(source: Source) -> Source:
    """For a module of either library that was trained elsewhere: what its architecture suggests."""
    module: Any = source.module
    if "timm" in sys.modules and getattr(module, "pretrained_cfg", None):
        guess = _guess(f"timm's {module.pretrained_cfg.get('architecture')}")
        transform = OwnTransform(_timm_transform(module), guess)
        return replace(source, transform=transform, labels=_timm_labels(module))
    if (weights := _published_weights(module, source.description)) is None:
        return source
    guess = _guess(f"torchvision's {weights}")
    is_published = weights.url.endswith(f"/{source.description}")
    labels = StoredLabels(tuple(weights.meta["categories"])) if is_published else None
    assumed = source.assumed
    if source.form == "state-dict" and getattr(module, "transform_input", None) is False:
        what = "transform_input=False, though torchvision's own weights are trained with True"
        assumed += (Assumption(what, "--model", "'FACTORY(transform_input=True)'"),)
    transform = OwnTransform(weights.transforms(), guess)
    return replace(source, transform=transform, labels=labels, assumed=assumed)


def _guess(origin: str) -> Assumption:
    return Assumption(f"pictures are prepared as for {origin}", keys=_PICTURE_KEYS)


def _timm_transform(module: Any) -> Any:
    from timm import data

    return data.create_transform(**data.resolve_model_data_config(module), is_training=False)


def _timm_labels(module: Any) -> StoredLabels | None:
    names = module.pretrained_cfg.get("label_names")
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=int)]
    return StoredLabels(tuple(map(str, names))) if names else None


def _imagenet_labels(module: Any) -> StoredLabels | None:
    """timm's own models have no names. It tells their classes by their number."""
    from timm import data

    if (subset := data.infer_imagenet_subset(module)) is None:
        return None
    info = data.ImageNetInfo(subset)
    names = tuple(info.index_to_description(index) for index in range(info.num_classes()))
    return StoredLabels(names, (Assumption(f"the classes are those of {subset}", "--labels"),))


def _published_weights(module: torch.nn.Module, file_name: str) -> Any:
    """Those of the same architecture, told by its count of weights outside the classifier."""
    home = type(module).__module__
    if not home.startswith("torchvision.models.") or home.count(".") != 2:
        return None
    from torchvision import models

    last = [each for each in module.modules() if hasattr(each, "weight")][-1:]
    family = [
        weights
        for name in models.list_models(models)
        if models.get_model_builder(name).__module__ == home
        for weights in models.get_model_weights(name)
    ]
    total = sum(each.numel() for each in module.parameters())
    own: list[Any] = list(last[0].parameters()) if last else []
    with_imagenet = total + sum(each.numel() // len(each) * (1000 - len(each)) for each in own)
    by_file = [each for each in family if each.url.endswith(f"/{file_name}")]
    # A new classifier may have several layers, so the nearest count will do.
    return min(
        by_file or family,
        key=lambda each: abs(each.meta["num_params"] - with_imagenet),
        default=None,
    )
