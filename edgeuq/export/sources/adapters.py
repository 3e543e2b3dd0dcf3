"""LoRA and other PEFT adapters, merged into the model that they adapt."""

import copy
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from edgeuq.errors import EdgeuqError
from edgeuq.export.assumptions import Assumption
from edgeuq.export.sources.files import find_file, is_hub_id
from edgeuq.export.sources.libraries import explained, needs_package, quiet_transformers
from edgeuq.export.sources.pretrained import (
    ASSET_FILES,
    describe_module,
    load_classifier,
    load_config,
    outline_of,
    saved_label_count,
)
from edgeuq.export.sources.source import Source, StoredLabels
from edgeuq.export.sources.unsupported import refuse_unsupported_architecture, untrained_classifier
from edgeuq.export.sources.weights import Weights, listed, refuse_mismatch
from edgeuq.spelling import option

ADAPTER_FILE = "adapter_config.json"
_WRAPPER = "base_model.model."
_SMALL_FILES = ["*.json", "*.txt", "*.model"]  # of a tokenizer or a processor


def load_adapter(location: str, description: str, named_base: str | None) -> Source:
    with quiet_transformers(), needs_package("peft", "A PEFT adapter"):
        import peft

    with explained(f"Cannot read the adapter in {location}", "Save it again with save_pretrained."):
        settings = peft.PeftConfig.from_pretrained(location)
        saved = peft.load_peft_weights(location, device="cpu")
    _refuse_unmergeable(description, settings)
    base = named_base or settings.base_model_name_or_path or ""
    if not (base and (Path(base).is_dir() or is_hub_id(base))):
        raise EdgeuqError(
            f"{description} is an adapter, and its base model {base or '(unnamed)'} is not here. "
            f"Add {option('--model', 'HUB_ID_OR_FOLDER')}."
        )
    has_own_config = find_file(location, "config.json") is not None
    revision = None if named_base or Path(base).is_dir() else settings.revision
    config = load_config(location) if has_own_config else load_config(base, revision)
    module = _base_model(base, revision, config, saved, description)
    with (
        quiet_transformers(),
        explained(f"{description} does not fit {base}", f"Name its base with {option('--model')}."),
    ):
        adapted = peft.PeftModel.from_pretrained(module, location, torch_device="cpu")
        wanted = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    # PEFT only warns of these, and leaves the layers as they were.
    spare = [key for key in saved.keys() - wanted.keys() if not _is_base_weight(key, module)]
    refuse_mismatch(description, base, missing=wanted.keys() - saved.keys(), unexpected=spare)
    has_assets = any(find_file(location, name) for name in ASSET_FILES)
    source = replace(
        merge_adapter(adapted, description),
        assets=location if has_assets else _assets(base, revision),
    )
    names = tuple(config.id2label[index] for index in range(config.num_labels))
    if has_own_config or re.fullmatch(r"LABEL_\d+", names[0]):
        return source
    borrowed = Assumption(f"the classes are those of the base model, {Path(base).name}", "--labels")
    return replace(source, labels=StoredLabels(names, (borrowed,)))


def merge_adapter(adapted: Any, description: str) -> Source:
    """The model as it was before the merge stays the reference, so the merge is checked too."""
    _refuse_unmergeable(description, adapted.active_peft_config)
    with explained(f"Cannot merge {description} into its base", "Train a LoRA adapter instead."):
        merged = copy.deepcopy(adapted).float().merge_and_unload().eval()
    source = describe_module(merged, description, "adapter")
    return replace(source, original=adapted.get_base_model())


def _refuse_unmergeable(name: str, settings: Any) -> None:
    if settings.is_prompt_learning:
        raise EdgeuqError(
            f"{name} learns a prompt ({settings.peft_type.value}), which cannot be merged into its "
            "base's weights. Train an adapter that can, such as LoRA or IA3."
        )
    if settings.task_type not in (None, "SEQ_CLS"):
        task = getattr(settings.task_type, "value", settings.task_type)
        raise EdgeuqError(
            f"{name} is an adapter for {task}, which is not supported. Give one that was trained "
            'with task_type="SEQ_CLS".'
        )


def _assets(base: str, revision: str | None) -> str:
    if revision is None:
        return base
    from huggingface_hub import snapshot_download

    with explained(f"Cannot fetch {base} at {revision}", "Check the connection."):
        return str(snapshot_download(base, revision=revision, allow_patterns=_SMALL_FILES))


def _base_model(
    base: str, revision: str | None, config: Any, saved: Weights, name: str
) -> torch.nn.Module:
    """With a classifier of the adapter's size. Whatever the base lacks, the adapter must hold."""
    refuse_unsupported_architecture(base, config)
    whole = {key.removeprefix(_WRAPPER): tensor for key, tensor in saved.items()}
    misshapen = [
        (key, whole[key].shape, tensor.shape)
        for key, tensor in outline_of(config).state_dict().items()
        if key in whole and whole[key].shape != tensor.shape
    ]
    if count := saved_label_count(misshapen, config.num_labels):
        config.num_labels = count
    with explained(f"Cannot load the base model {base}", f"Name it with {option('--model')}."):
        module, report = load_classifier(base, config, revision=revision)
    unset = {*report["missing_keys"], *(key for key, _, _ in report["mismatched_keys"])}
    if random := unset - whole.keys():
        raise untrained_classifier(
            name, f"lacks {listed(random)}, as its base does (see modules_to_save in PEFT)"
        )
    return module


def _is_base_weight(key: str, module: torch.nn.Module) -> bool:
    """PEFT also saves an embedding whole, if it was adapted or resized."""
    return key.removeprefix(_WRAPPER) in module.state_dict()
