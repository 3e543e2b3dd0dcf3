import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeuq.modalities.modality import Prepared
from edgeuq.runtime.batches import plan_batches


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.integers(1, 99), min_size=1, max_size=80), st.integers(1, 400), st.integers(0, 30)
)
def test_every_row_is_batched_once_within_the_budget(lengths, budget, allowance):
    lengths = np.array(lengths)
    prepared = Prepared(len(lengths), dict, lengths)
    batches = list(plan_batches(prepared, lambda tokens: max(1, budget // tokens), allowance))
    assert sorted(row for rows, _ in batches for row in rows) == list(range(len(lengths)))
    for rows, tokens in batches:
        assert tokens == lengths[rows].max()
        assert len(rows) == 1 or len(rows) * tokens <= budget
        assert (tokens - lengths[rows]).sum() <= allowance


def test_rows_of_one_length_fill_their_batches():
    prepared = Prepared(10, dict, np.array([5, 9] * 5))
    assert [len(rows) for rows, _ in plan_batches(prepared, lambda _: 4, 0)] == [4, 1, 4, 1]
