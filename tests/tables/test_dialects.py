"""For generated tables in every dialect: each row gives its own result, or the read is refused."""

import os
import random

import numpy as np
import pandas as pd
import pytest

from edgeuq.errors import EdgeuqError
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.modalities.text.reader import TextReader
from edgeuq.tables.labels import match_labels
from tests.backports import catch_warnings
from tests.tables.writers import OF_NUMBERS, TABLES

# Texts that look like a header, a comment, a number, or the end of a cell.
PIECES = ["review", "text", "label", "fine film", "é", "0", "1,5", "# a", "True", ",", ";", "\t"]
PIECES += ['"', "\n", " ", "|", "[", "{"]
NUMBERS = [0.0, 1.0, 2.0, -3.0, 0.25, 1.125, 1234.5, 1e-07]
FEATURES = ("a", "b", "c")
TABLES_EACH = 10 * int(os.environ.get("EDGEUQ_FUZZ", 1))


def text_table(rng):
    """With the texts that are expected, None for a missing one."""
    count = rng.randint(1, 6)
    made = ("".join(rng.choices(PIECES, k=rng.choice([1, 1, 2, 4]))) for _ in range(count))
    texts = [text if text.strip() else "review" for text in made]
    columns = {rng.choice(["text", "Review Text", "sentence"]): texts}
    if rng.random() < 0.7:
        columns["label"] = rng.choices([True, False], k=count)
    if rng.random() < 0.4:
        columns["id"] = range(count)
    return pd.DataFrame(columns)[rng.sample(list(columns), len(columns))], texts


def number_table(rng):
    count = rng.randint(1, 6)
    columns = {name: rng.choices(NUMBERS, k=count) for name in "ab"}
    columns |= {name: rng.choices([True, False], k=count) for name in ("c", "label")}
    frame = pd.DataFrame(columns)
    return frame[rng.sample(list(columns), 4)], frame[list(FEATURES)].to_numpy(float).tolist()


def attempts(read, write, make, reader, seed):
    """Each table with its rows as they were read, or with None where it was refused."""
    rng = random.Random(seed)
    for _ in range(TABLES_EACH):
        frame, expected = make(rng)
        name, content = write(frame)
        try:
            with catch_warnings(action="ignore"):
                yield frame, expected, read(content, reader, name, on_error="skip")
        except EdgeuqError:
            yield frame, expected, None


def check(found):
    whole = 0
    for frame, expected, rows in found:
        if rows is None:
            continue
        assert sorted([*rows.numbers, *rows.errors]) == list(range(1, len(frame) + 1)), frame
        inputs = rows.inputs if isinstance(rows.inputs, list) else rows.inputs.tolist()
        assert inputs == [expected[number - 1] for number in rows.numbers], frame
        if "label" in frame:
            truth = match_labels(rows.labels, rows.numbers, ["no", "yes"])
            assert truth.tolist() == frame["label"].to_numpy()[rows.numbers - 1].tolist()
        whole += not rows.errors
    return whole


@pytest.mark.parametrize("dialect", TABLES)
def test_texts(read, dialect):
    whole = check(attempts(read, TABLES[dialect], text_table, TextReader(), dialect))
    # Nothing in a lone quoted column shows that its quotes are escaped as R escapes them.
    assert whole >= TABLES_EACH * (0.8 if dialect == "write.table without row names" else 1)


@pytest.mark.parametrize("dialect", [*TABLES, *OF_NUMBERS])
def test_numbers(read, dialect):
    write, reader = (TABLES | OF_NUMBERS)[dialect], NumberReader((3,), FEATURES)
    assert check(attempts(read, write, number_table, reader, dialect)) == TABLES_EACH


@pytest.mark.parametrize("dialect", [*TABLES, *OF_NUMBERS])
def test_rows_with_missing_values_keep_their_places(read, dialect):
    def with_gaps(rng):
        frame, expected = number_table(rng)
        frame = frame.astype(float)
        for at in range(len(frame) - 1):  # an empty row at the end is padding
            if rng.random() < 0.4:
                frame.loc[at, rng.choice([["a"], list(frame.columns)])] = np.nan
        return frame, expected

    write, reader = (TABLES | OF_NUMBERS)[dialect], NumberReader((3,), FEATURES)
    found = list(attempts(read, write, with_gaps, reader, dialect))
    check(found)
    for frame, _, rows in found:
        assert list(rows.errors) == (np.flatnonzero(frame["a"].isna()) + 1).tolist()
