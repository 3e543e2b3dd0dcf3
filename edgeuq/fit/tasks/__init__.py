"""What training a head needs to know of each task."""

from edgeuq.fit.heads.examples import Examples
from edgeuq.fit.heads.problem import Problem, choose_basis
from edgeuq.fit.tasks import classification, multi_label, regression
from edgeuq.tasks import TASK_OF_KIND, per_task
from edgeuq.uncertainty.summary import Output

TRAININGS = per_task(
    classification=classification.TRAINING,
    multi_label=multi_label.TRAINING,
    regression=regression.TRAINING,
)


def pose_problem(examples: Examples, output: Output) -> Problem:
    training = TRAININGS[TASK_OF_KIND[output.kind].name]
    basis = choose_basis(examples.known)
    output, posterior = training.pose(examples.known.train, basis, output)
    return Problem(examples, output, basis, posterior, training)
