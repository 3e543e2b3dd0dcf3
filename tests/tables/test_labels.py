import numpy as np
import pytest

from edgeuq.errors import EdgeuqError
from edgeuq.tables.labels import match_labels
from edgeuq.tasks.regression import parse_targets

ROWS = np.arange(11, 20)
SENTIMENT = ["NEGATIVE", "POSITIVE"]


@pytest.mark.parametrize(
    ("written", "names", "expected"),
    [
        (["POSITIVE", "negative", "1", "0.0", " 1.0"], SENTIMENT, [1, 0, 1, 0, 1]),
        (["1", "5.0", "3"], list("12345"), [0, 4, 2]),
        (["0", "1"], ["1", "0"], [1, 0]),
        (["us", "US"], ["US", "us"], [1, 0]),
        (["Not Entailment", "NaN"], ["nan", "not_entailment"], [1, 0]),
    ],
)
def test_labels_are_matched(written, names, expected):
    assert match_labels(written, ROWS, names).tolist() == expected


@pytest.mark.parametrize(
    ("written", "names", "message"),
    [
        (["1", "neutral"], SENTIMENT, "Row 12: the label 'neutral' is unknown"),
        (["2"], SENTIMENT, "index from 0 to 1"),
        (["-1"], SENTIMENT, "is missing"),
        (["0.5"], SENTIMENT, "unknown"),
        (["4", "0"], list("12345"), "Row 12: .* none is read as an index"),
        (["Us"], ["US", "us"], "Row 11: the label 'Us' could be any of 'US', 'us'"),
    ],
)
def test_unknown_or_ambiguous_label_is_named(written, names, message):
    with pytest.raises(EdgeuqError, match=message):
        match_labels(written, ROWS, names)


def test_targets():
    assert parse_targets(["1.5", "-2e3"], ROWS).tolist() == [1.5, -2000]
    assert parse_targets(["1,5", "2,125"], ROWS).tolist() == [1.5, 2.125]
    with pytest.raises(EdgeuqError, match="Row 12, label column: 'nan'"):
        parse_targets(["1", "nan"], ROWS)
