import numpy as np
import pytest

from edgeuq.uncertainty.novelty import is_rank_table, rank, rank_table


def test_new_values_from_the_same_source_have_uniform_ranks():
    reference, new = np.random.default_rng(0).lognormal(size=(2, 20_000))
    shares = np.linspace(0.05, 0.95, 10)
    assert np.quantile(rank(new, rank_table(reference)), shares) == pytest.approx(shares, abs=0.015)


def test_values_far_beyond_the_reference_do_not_tie():
    ranks = rank(np.array([9, 10, 20, 100, 1000]), rank_table(np.arange(10.0)))
    assert ranks[0] == pytest.approx(10 / 11)
    assert (np.diff(ranks) > 0).all() and ranks[-1] < 1


def test_a_constant_reference_puts_its_value_in_the_middle():
    table = rank_table(np.ones(30))
    assert is_rank_table(table)
    assert rank(np.ones(1), table) == pytest.approx([0.5])
