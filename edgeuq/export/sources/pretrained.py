"""Transformers models: from the hub, from a folder, from bare weights or already in memory."""

import json
from pathlib import Path
from typing import Any

import torch

from edgeuq.errors import EdgeuqError
from edgeuq.export.sources.files import read_json
from edgeuq.export.sources.libraries import explained, quiet_transformers
from edgeuq.export.sources.source import Source, TextRules
from edgeuq.export.sources.unsupported import (
    SUPPORTED,
    refuse_unsupported_architecture,
    refuse_unsupported_task,
    untrained_classifier,
)
from edgeuq.export.sources.vision import with_library_defaults
from edgeuq.export.sources.weights import Weights, listed, refuse_mismatch, strip_prefixes
from edgeuq.spelling import option

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")
ASSET_FILES = (*TOKENIZER_FILES, "preprocessor_config.json")


def load_pretrained(location: str, description: str) -> Source:
    """`location` is a hub id or a folder written by `save_pretrained`."""
    config = load_config(location)
    refuse_unsupported_task(location, config.architectures or ())
    with explained(
        f"Cannot load the weights of {location}",
        "If they are in a file of your own, give that file as the source.",
    ):
        module, report = load_classifier(location, config)
    if report["missing_keys"]:
        raise untrained_classifier(location, f"has no {listed(report['missing_keys'])}")
    # Spare weights are usual here: many published classifiers keep a pre-training head.
    refuse_mismatch(location, type(module).__name__, misshapen=report["mismatched_keys"])
    return Source(
        description=description,
        form="transformers",
        module=module,
        config=module.config,
        assets=location,
        texts=TextRules(prompt=default_prompt(location)),
    )


def default_prompt(location: str) -> str:
    """What sentence-transformers puts before each text, or before a pair's first."""
    settings = read_json(location, "config_sentence_transformers.json")
    return str((settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or "")


def build_classifier(architecture: str, weights: Weights, name: str) -> torch.nn.Module:
    """The classifier of a hub id's or folder's architecture, holding exactly `weights`."""
    config = load_config(architecture)
    refuse_unsupported_architecture(name, config)
    with explained(
        f"Cannot load {name} as {architecture}", f"Name its class with {option('--model')}."
    ):
        weights = strip_prefixes(weights, outline_of(config).state_dict())
        module, report = load_classifier(None, config, weights)
        if label_count := saved_label_count(report["mismatched_keys"], config.num_labels):
            config.num_labels = label_count
            module, report = load_classifier(None, config, weights)
    if report["missing_keys"]:
        refuse_unsupported_task(name, _own_classes(config, architecture, name))
    refuse_mismatch(
        name,
        type(module).__name__,
        missing=report["missing_keys"],
        unexpected=report["unexpected_keys"],
        misshapen=report["mismatched_keys"],
    )
    own_config: Any = module.config
    own_config.name_or_path = architecture
    return module


def outline_of(config: Any) -> Any:
    """The config's classifier, without weights."""
    with quiet_transformers(), torch.device("meta"):
        return _classifier_class(config)(config)


def load_config(location: str, revision: str | None = None) -> Any:
    if Path(location).is_dir():
        failure, remedy = f"Cannot read the config.json in {location}", "Save the model again."
    else:
        failure = f"{location} is not a file or folder here, and did not load from the hub"
        remedy = "Check the name and the connection."
    with quiet_transformers(), explained(failure, remedy):
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(location, revision=revision, trust_remote_code=False)


def has_config(folder: Path) -> bool:
    """Whether `folder` has a Transformers config. Training scripts use the same file name."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(config, dict) and "model_type" in config


def describe_module(
    module: torch.nn.Module, description: str, form: str, folder: Path | None = None
) -> Source:
    """A module as a source, with its config and the place of its tokenizer if it has them."""
    # Matched by name, so that a plain torch model does not wait for Transformers to import.
    classes = [c.__name__ for c in type(module).__mro__ if c.__module__.startswith("transformers.")]
    if "PreTrainedModel" not in classes:
        return with_library_defaults(Source(description=description, form=form, module=module))
    config: Any = module.config
    # Only its own class counts: a user's subclass may well have added a classifier.
    refuse_unsupported_task(description, {type(module).__name__}.intersection(classes))
    is_beside = folder is not None and any((folder / name).is_file() for name in ASSET_FILES)
    assets = str(folder) if is_beside else config.name_or_path or None
    return Source(description=description, form=form, module=module, config=config, assets=assets)


def _own_classes(config: Any, architecture: str, name: str) -> list[str]:
    """A config speaks for the weights beside it, but not for those that borrow it."""
    return (config.architectures or []) if Path(architecture) == Path(name).parent else []


def _classifier_class(config: Any) -> Any:
    import transformers

    for table in (getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in SUPPORTED):
        if type(config) in table:
            found = table[type(config)]
            classes = found if isinstance(found, tuple) else (found,)
            named = [c for c in classes if c.__name__ in (config.architectures or ())]
            return (named or classes)[0]
    raise EdgeuqError(
        f"Transformers has no classifier of the type '{config.model_type}'. Give "
        f"the weights file, with {option('--code', 'FILE.py')} {option('--model', 'CLASS')}."
    )


def load_classifier(
    location: str | None, config: Any, weights: Weights | None = None, revision: str | None = None
) -> tuple[torch.nn.Module, dict[str, Any]]:
    # Unlike load_state_dict, this renames the keys that earlier versions of Transformers wrote.
    with quiet_transformers():
        module, report = _classifier_class(config).from_pretrained(
            location,
            config=config,
            revision=revision or "main",
            state_dict=None if weights is None else dict(weights),
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    return module, report


def saved_label_count(misshapen: Any, label_count: int) -> int | None:
    """The weights' number of labels, if that is all that sets them apart from the config."""
    counts = {
        saved[0] if wanted[0] == label_count and saved[1:] == wanted[1:] else None
        for _, saved, wanted in misshapen
    }
    return counts.pop() if len(counts) == 1 else None
