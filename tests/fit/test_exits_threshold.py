import numpy as np
import pytest

from edgeuq.fit.exits.threshold import Costs, HeldOut, Rule, choose_rule, rows_needed

COSTS = Costs(depths=np.array([0.3, 0.6]), tolls=np.array([0.01, 0.01]))


def draw(rows, rng):
    """Two exits, each of which errs less as its margin grows."""
    margins = rng.exponential([[2.0], [4.0]], (2, rows))
    return HeldOut(margins, rng.random((2, rows)) < 1 / (1 + np.exp(margins)), np.ones(rows))


def test_the_agreement_holds_with_90_percent_confidence_and_little_to_spare(monkeypatch):
    monkeypatch.setattr("edgeuq.fit.exits.threshold._THRESHOLDS", np.geomspace(8, 0.5, 100))
    rng = np.random.default_rng(0)
    planning, population = draw(50, rng).margins, draw(100_000, rng)
    rules = [choose_rule(planning, draw(400, rng), COSTS, 0.95) for _ in range(120)]
    rates = np.array([population.disagreements(rule) / 100_000 for rule in rules])
    assert 0.02 < np.mean(rates > 0.05) < 0.15
    assert rates.mean() > 0.03


@pytest.mark.parametrize("agreement", [0.9, 0.98, 0.99])
def test_the_rows_needed_are_just_enough_if_all_agree(agreement):
    def rule(rows):
        perfect = HeldOut(np.full((2, rows), 5.0), np.zeros((2, rows), bool), np.ones(rows))
        return choose_rule(perfect.margins, perfect, COSTS, agreement)

    assert rule(rows_needed(agreement)) is not None
    assert rule(rows_needed(agreement) - 1) is None


def test_no_rule_is_tried_after_one_has_failed():
    # Under a threshold of 2, every row would leave at the first exit, which never errs.
    margins, differs = np.array([[2.0] * 200, [9.0] * 200]), np.zeros((2, 200), bool)
    assert choose_rule(margins, HeldOut(margins, differs, np.ones(200)), COSTS, 0.9).threshold < 2
    differs[1] = True
    assert choose_rule(margins, HeldOut(margins, differs, np.ones(200)), COSTS, 0.9) is None


def test_an_exit_that_too_few_rows_take_stays_closed():
    margins = np.array([[9.0] + [0.0] * 199, [9.0] * 200])
    held_out = HeldOut(margins, np.zeros((2, 200), bool), np.ones(200))
    rule = choose_rule(margins, held_out, COSTS, 0.9)
    assert rule.is_open.tolist() == [False, True]
    assert held_out.speed_up(rule, COSTS) == pytest.approx(1 / 0.61)


def test_long_rows_count_for_more_of_the_time():
    held_out = HeldOut(np.array([[5.0, 0], [0, 0]]), np.zeros((2, 2), bool), np.array([1, 3]))
    speed_up = held_out.speed_up(Rule(1.0, np.array([True, True])), COSTS)
    assert speed_up == pytest.approx(4 / (0.31 + 3 * 1.02))
