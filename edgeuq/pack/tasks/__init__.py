"""The sums that `score` does in NumPy for each output kind, as ONNX nodes."""

from collections.abc import Mapping

from edgeuq.pack.tasks import classification, multi_label, regression
from edgeuq.pack.tasks.summary import SummaryNodes
from edgeuq.tasks import per_task

_OF_TASK: dict[str, Mapping[str, type[SummaryNodes]]] = per_task(
    classification=classification.NODES, multi_label=multi_label.NODES, regression=regression.NODES
)
NODES_OF_KIND = {kind: nodes for own in _OF_TASK.values() for kind, nodes in own.items()}
