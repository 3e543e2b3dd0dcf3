import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax

from edgeuq.uncertainty.exits import DISSENT, EXIT, dissent, fit_exit_scales
from edgeuq.uncertainty.summary import Draws


def test_dissent_weighs_the_students_best_other_class_against_the_answer():
    student = np.array([[3.0, 1, 0], [3, 1, 0], [0, 0, 0]])
    answers = np.array([[9.0, 0, 0], [0, 0, 9], [0, 9, 0]])
    assert dissent(student, answers) == pytest.approx(expit([-2, 3, 0]))


def miscalibrated(rows, seed):
    """Exit 0 is too sure by half, as is exit 2 where the student dissents. Exit 1 is unused."""
    rng = np.random.default_rng(seed)
    true_logits, exits = rng.normal(0, 2, (rows, 4)), 2 * rng.integers(2, size=rows)
    dissents = rng.random(rows) * (exits > 0)
    truth = (true_logits + rng.gumbel(size=(rows, 4))).argmax(axis=1)
    return true_logits * 3 * 1.5 ** ((exits == 0) + dissents)[:, None], exits, dissents, truth


@pytest.mark.parametrize("seed", range(3))
def test_the_scales_are_the_likeliest_under_their_priors(seed):
    logits, exits, dissents, truth = miscalibrated(200, seed)

    def loss(logs):
        factors = np.exp(logs[0] + logs[1:4][exits] + logs[4] * dissents)[:, None]
        prior = np.square(logs / [3, 0.15, 0.15, 0.15, 0.3]).sum() / 2
        return prior - log_softmax(logits * factors, axis=1)[np.arange(200), truth].sum()

    scales = fit_exit_scales(logits, exits, dissents, truth, 2)
    expected = minimize(loss, np.zeros(5)).x[1:]
    assert [*scales.by_exit, scales.by_dissent] == pytest.approx(expected, abs=1e-3)
    assert scales.by_exit[1] == pytest.approx(0, abs=1e-6)


def test_many_rows_bring_the_exits_to_one_scale_and_change_no_answer():
    logits, exits, dissents, truth = miscalibrated(100_000, 0)
    scales = fit_exit_scales(logits, exits, dissents, truth, 2)
    found = scales.by_exit[0] - scales.by_exit[2], scales.by_dissent
    assert found == pytest.approx((-np.log(1.5),) * 2, abs=0.06)
    scaled = scales.apply(Draws(logits[:, None], logits, {EXIT: exits, DISSENT: dissents}))
    assert (softmax(scaled.samples[:, 0], axis=1).argmax(1) == logits.argmax(1)).all()
