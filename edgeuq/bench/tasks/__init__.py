"""How the bench judges each task."""

from edgeuq.bench.tasks import classification, multi_label, regression
from edgeuq.tasks import per_task

JUDGES = per_task(
    classification=classification.JUDGE, multi_label=multi_label.JUDGE, regression=regression.JUDGE
)
