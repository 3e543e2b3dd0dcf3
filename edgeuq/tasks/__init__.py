"""What an answer is. Each task is a folder, found by the output kind in a manifest."""

from edgeuq.tasks.classification import Classification
from edgeuq.tasks.multi_label import MultiLabel
from edgeuq.tasks.regression import Regression
from edgeuq.tasks.task import Task

_IN_ORDER: tuple[Task, ...] = (
    # An export asks them in this order whether a model is theirs. The last takes any model.
    Regression(),
    MultiLabel(),
    Classification(),
)
TASKS = {task.name: task for task in _IN_ORDER}
TASK_OF_KIND = {kind: task for task in _IN_ORDER for kind in task.kinds}
OUTPUT_KINDS = {kind: task.kinds[kind] for kind, task in TASK_OF_KIND.items()}

__all__ = ["OUTPUT_KINDS", "TASKS", "TASK_OF_KIND", "Task"]
