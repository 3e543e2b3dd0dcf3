import numpy as np
import pytest

from edgeuq.fit.exits.pipeline import logit_scales
from edgeuq.fit.exits.thresholds import (
    Costs,
    HeldOut,
    Rule,
    choose_rule,
    rows_needed,
    strict_to_loose,
)
from edgeuq.fit.exits.timing import costs_from

COSTS = Costs(depths=np.array([0.3, 0.6]), tolls=np.array([0.01, 0.01]))


def rule_for(tuning_margins, held_out, agreement, costs=COSTS):
    return choose_rule(list(strict_to_loose(tuning_margins, costs)), held_out, costs, agreement)


def draw(rows, rng):
    """Two exits, each of which errs less as its margin grows."""
    margins = rng.exponential([[2.0], [4.0]], (2, rows))
    return HeldOut(margins, rng.random((2, rows)) < 1 / (1 + np.exp(margins)), np.ones(rows))


def test_the_agreement_holds_with_90_percent_confidence_and_little_to_spare(monkeypatch):
    monkeypatch.setattr("edgeuq.fit.exits.thresholds._THRESHOLDS", np.geomspace(8, 0.5, 100))
    rng = np.random.default_rng(0)
    laid_out, population = list(strict_to_loose(draw(50, rng).margins, COSTS)), draw(100_000, rng)
    rules = [choose_rule(laid_out, draw(400, rng), COSTS, 0.95) for _ in range(120)]
    rates = np.array([population.disagreements(rule).total_events / 100_000 for rule in rules])
    assert 0.02 < np.mean(rates > 0.05) < 0.15
    assert rates.mean() > 0.03


@pytest.mark.parametrize("agreement", [0.9, 0.98, 0.99])
def test_the_rows_needed_are_just_enough_if_all_agree(agreement):
    def rule(rows):
        perfect = HeldOut(np.full((2, rows), 5.0), np.zeros((2, rows), bool), np.ones(rows))
        return rule_for(perfect.margins, perfect, agreement)

    assert rule(rows_needed(agreement)) is not None
    assert rule(rows_needed(agreement) - 1) is None


def test_no_rule_is_tried_after_one_has_failed():
    # Under a threshold of 2, every row would leave at the first exit, which never errs.
    margins, differs = np.array([[2.0] * 200, [9.0] * 200]), np.zeros((2, 200), bool)
    assert rule_for(margins, HeldOut(margins, differs, np.ones(200)), 0.9).threshold < 2
    differs[1] = True
    assert rule_for(margins, HeldOut(margins, differs, np.ones(200)), 0.9) is None


def test_an_exit_that_too_few_rows_take_stays_closed():
    margins = np.array([[9.0] + [0.0] * 199, [9.0] * 200])
    held_out = HeldOut(margins, np.zeros((2, 200), bool), np.ones(200))
    rule = rule_for(margins, held_out, 0.9)
    assert rule.is_open.tolist() == [False, True]
    assert held_out.speed_up(rule, COSTS) == pytest.approx(1 / 0.61)


def test_long_rows_count_for_more_of_the_time():
    held_out = HeldOut(np.array([[5.0, 0], [0, 0]]), np.zeros((2, 2), bool), np.array([1, 3]))
    speed_up = held_out.speed_up(Rule(1.0, np.array([True, True])), COSTS)
    assert speed_up == pytest.approx(4 / (0.31 + 3 * 1.02))


def test_the_same_rows_get_other_exits_on_a_machine_with_other_times():
    margins = np.array([[9.0] * 60 + [0.0] * 140, [9.0] * 200])
    held_out = HeldOut(margins, np.zeros((2, 200), bool), np.ones(200))
    # The first exit saves 0.3 for 30% of the rows, and spares those the second's toll.
    for toll, is_open in ((0.09, True), (0.1, False)):
        costs = Costs(COSTS.depths, np.array([toll, 0.01]))
        assert rule_for(margins, held_out, 0.9, costs).is_open.tolist() == [is_open, True]
    assert rule_for(margins, held_out, 0.9, Costs(COSTS.depths, np.array([0.5, 0.5]))) is None


def test_times_become_shares_of_a_full_pass():
    tokens = np.array([10.0, 30])
    blocks = np.outer(tokens, [0, 0.2, 0.1]) + np.array([0, 1.5, 1.5])
    costs = costs_from(np.ones(2), blocks, np.full((2, 2), 0.5), tokens, uncut=99)
    assert (*costs.depths, *costs.tolls) == pytest.approx((0.1, 0.65, 0.05, 0.05))
    assert costs.by_size == pytest.approx(0.6)
    # The stages take 18 seconds, and the uncut encoder 2 less: one more for each exit, of 18.
    costs = costs_from(np.ones(2), blocks, np.full((2, 2), 0.5), tokens, uncut=16)
    assert costs.tolls == pytest.approx([2 / 18, 2 / 18])


def test_exits_that_would_each_pay_stay_within_a_fifth_of_a_pass():
    margins = 9.0 * (np.arange(200) // 50 == np.arange(3)[:, None])
    held_out = HeldOut(margins, np.zeros((3, 200), bool), np.ones(200))
    for toll, is_open in ((0.06, [True, True, True]), (0.07, [True, True, False])):
        costs = Costs(np.array([0, 0.1, 0.2]), np.full(3, toll))
        assert rule_for(margins, held_out, 0.9, costs).is_open.tolist() == is_open


def test_a_scale_undoes_an_exits_own_and_heeds_its_disagreements():
    full = np.random.default_rng(0).normal(0, 4, (600, 5))
    exits, taken = np.array([full / 3, full * 2, full]), np.arange(600) % 3
    exits[2, :60] *= -1
    shy, bold, sometimes_wrong = logit_scales(taken, exits, full)
    assert (shy, bold) == pytest.approx((3, 0.5)) and 0.3 < sometimes_wrong < 0.8
