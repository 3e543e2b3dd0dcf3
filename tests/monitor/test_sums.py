"""The sequential test and its bounds, against the plain recursion, SciPy and simulation."""

import math

import numpy as np
import pytest
from scipy import stats

from edgeuq.monitor.cusum import ODDS_RATIOS, Sums, highest_rates, thresholds_for
from edgeuq.uncertainty.reference import BOTH_WAYS, marks_of


def pages_recursion(hits, bounds, thresholds):
    """Each crossing's row, start, event, hits and trials, by the likelihood ratios themselves."""
    found, sums = [], {}
    for row, values in enumerate(hits, 1):
        for event, (hit, rate) in enumerate(zip(values, bounds, strict=True)):
            for ratio in ODDS_RATIOS:
                level, since, seen = sums.get((event, ratio), (0, row, []))
                if not math.isnan(hit):
                    raised = ratio * rate / (1 - rate + ratio * rate)
                    level += hit * math.log(raised / rate)
                    level += (1 - hit) * math.log((1 - raised) / (1 - rate))
                    seen = [*seen, hit]
                sums[event, ratio] = (level, since, seen) if level > 0 else (0, row + 1, [])
        beyond = np.array([level for level, _, _ in sums.values()]) - thresholds.ravel()
        (event, _), (_, since, seen) = list(sums.items())[beyond.argmax()]
        if beyond.max() >= 0:
            found.append((row, since, event, pytest.approx(sum(seen), abs=1e-5), len(seen)))
            sums = {}
    return found


@pytest.mark.parametrize("seed", range(4))
def test_any_blocks_give_the_crossings_of_the_recursion(seed):
    rng = np.random.default_rng(seed)
    bounds = np.array([0.5, 0.1, 0.02])
    hits = (rng.random((900, 3)) < np.repeat([bounds * 0.8, bounds * 1.6], 450, 0)).astype(float)
    hits[:, 1] *= rng.choice([1, 0.5], 900)
    hits[rng.random(hits.shape) < 0.2] = np.nan
    sums, found, thresholds = Sums.starting(3), [], thresholds_for(bounds, 100)
    for rows in np.split(np.arange(1, 901), np.sort(rng.choice(900, 5 * seed))):
        sums, crossings = sums.advanced(
            rows, hits[rows - 1], np.ones(len(rows)), bounds, thresholds
        )
        found += crossings
    assert len(found) > 3 and found == pages_recursion(hits, bounds, thresholds)


@pytest.mark.parametrize("bounds", [[0.5, 0.1, 0.01], [0.5], [0.002], [0.97, 1.0]], ids=str)
def test_false_alarms_are_as_rare_as_asked_even_at_the_bounds(bounds):
    bounds, rows = np.array(bounds), np.arange(1, 60_001)
    hits = (np.random.default_rng(0).random((len(rows), len(bounds))) < bounds).astype(float)
    thresholds = thresholds_for(bounds, 300)
    _, crossings = Sums.starting(len(bounds)).advanced(
        rows, hits, np.ones(len(rows)), bounds, thresholds
    )
    assert len(rows) / 6000 < len(crossings) < len(rows) / 300


@pytest.mark.parametrize("rows", [1, 19, 872, 50_000])
def test_the_bounds_are_clopper_and_pearsons(rows):
    counts = np.unique(np.geomspace(1, rows, 12).astype(int)) - 1
    expected = stats.beta.isf(0.003, counts + 1, rows - counts)
    np.testing.assert_allclose(highest_rates(counts, rows, 0.003), expected, rtol=1e-6)
    assert highest_rates(np.array([rows]), rows, 0.003) == 1


def test_a_small_reference_seldom_bounds_a_rate_too_low():
    rng, too_low = np.random.default_rng(0), 0
    for _ in range(200):
        sides, cuts, counts = marks_of(rng.random(100), BOTH_WAYS)
        true_rates = np.where(sides > 0, 1 - cuts, cuts)
        too_low += (true_rates > highest_rates(counts, 100, 0.1 / len(counts))).any()
    assert 3 < too_low <= 28


@pytest.mark.parametrize("values", [[0.123456789] * 50, [1e-9 / 3, 2 / 3, 1e6 / 7] * 20])
def test_rows_that_tie_stay_on_their_side_when_rounded(values):
    written = np.array([float(f"{value:.7g}") for value in values])
    for side, cut, count in marks_of(np.array(values), BOTH_WAYS).T:
        assert np.count_nonzero(side * written > side * cut) == count
