"""What an answer is. Each task is a folder, found by the output kind in a manifest."""

from typing import TypeVar

from edgeuq.tasks.classification import Classification
from edgeuq.tasks.multi_label import MultiLabel
from edgeuq.tasks.regression import Regression
from edgeuq.tasks.task import Task

T = TypeVar("T")


def per_task(*, classification: T, multi_label: T, regression: T) -> dict[str, T]:
    """A table by `name`. With a new argument here, mypy names each table that lacks its entry."""
    # An export asks them in this order whether a model is theirs. The last takes any model.
    return {
        Regression.name: regression,
        MultiLabel.name: multi_label,
        Classification.name: classification,
    }


TASKS: dict[str, Task] = per_task(
    classification=Classification(), multi_label=MultiLabel(), regression=Regression()
)
TASK_OF_KIND = {kind: task for task in TASKS.values() for kind in task.kinds}
OUTPUT_KINDS = {kind: task.kinds[kind] for kind, task in TASK_OF_KIND.items()}

__all__ = ["OUTPUT_KINDS", "TASKS", "TASK_OF_KIND", "Task", "per_task"]
