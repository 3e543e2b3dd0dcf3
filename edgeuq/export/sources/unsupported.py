"""Refusing, by name, the Transformers models that give neither labels nor a value for a row."""

from collections.abc import Iterable
from typing import Any

from edgeuq.errors import EdgeuqError

SUPPORTED = ("SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION")
_BARE = "MODEL_MAPPING_NAMES"
# Keyed by Transformers' own tables of classes. A class in several gets the first one's name.
_TASK_NAMES = {
    "TOKEN_CLASSIFICATION": "token tagging",
    "QUESTION_ANSWERING": "question answering",
    "CTC": "audio transcription",
    "SPEECH_SEQ_2_SEQ": "audio transcription",
    "SEQ_TO_SEQ_CAUSAL_LM": "text generation",
    "MASKED_LM": "masked language modelling",
    "CAUSAL_LM": "text generation",
    "OBJECT_DETECTION": "object detection",
}
# What a classifier is fine-tuned from. Its config goes on naming the class that it started as.
_STARTING_POINTS = {None, "masked language modelling", "text generation", "pretraining"}
_SPEECH_BASE = "ForCTC"  # its encoder serves a classifier too


def refuse_unsupported_task(name: str, classes: Iterable[str]) -> None:
    """`classes` names the model's class. One that Transformers does not list is let through."""
    for class_name, task in _unsupported_tasks(classes).items():
        if task is None:
            raise untrained_classifier(name, f"is a bare encoder ({class_name})")
        if task in _STARTING_POINTS:
            raise untrained_classifier(name, f"is a model for {task} ({class_name})")
        raise _unsupported(name, f"{task} ({class_name})")


def refuse_unsupported_architecture(name: str, config: Any) -> None:
    """The same for a config that only lends its architecture to weights kept elsewhere."""
    tasks = _unsupported_tasks(config.architectures or ())
    finished = [class_name for class_name, task in tasks.items() if task not in _STARTING_POINTS]
    refuse_unsupported_task(name, [each for each in finished if not each.endswith(_SPEECH_BASE)])


def untrained_classifier(name: str, reason: str) -> EdgeuqError:
    return EdgeuqError(
        f"{name} {reason}, so its classifier would be random. "
        "It must be fine-tuned first, for classification or regression."
    )


def _unsupported(name: str, task: str) -> EdgeuqError:
    return EdgeuqError(
        f"{name} is a model for {task}, which is not supported. "
        "Give a classifier or a regressor of texts, images, sounds or numbers."
    )


def _unsupported_tasks(classes: Iterable[str]) -> dict[str, str | None]:
    """The task of each class that is known and unsupported; None for a bare encoder."""
    from transformers.models.auto import modeling_auto

    tables = {
        name.removeprefix("MODEL_FOR_").removesuffix("_MAPPING_NAMES"): table
        for name, table in vars(modeling_auto).items()
        if name.startswith("MODEL_FOR_") and name.endswith("_MAPPING_NAMES")
    }
    tasks: dict[str, str | None] = {}
    for class_name in classes:
        keys = [key for key in (*_TASK_NAMES, *tables) if _lists(tables.get(key, {}), class_name)]
        if any(key in SUPPORTED for key in keys):
            continue
        if _lists(getattr(modeling_auto, _BARE), class_name):
            tasks[class_name] = None
        elif keys:
            tasks[class_name] = _TASK_NAMES.get(keys[0], keys[0].lower().replace("_", " "))
    return tasks


def _lists(table: dict[str, str | tuple[str, ...]], class_name: str) -> bool:
    return any(
        class_name == entry if isinstance(entry, str) else class_name in entry
        for entry in table.values()
    )
