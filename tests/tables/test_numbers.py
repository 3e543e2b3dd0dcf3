import io

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from edgeuq.errors import EdgeuqError, EdgeuqWarning
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.modalities.text.reader import TextReader

pytestmark = pytest.mark.filterwarnings("ignore:.*are read in that order")

TWO = NumberReader((2,))
NAMED = NumberReader((2,), ("fly_ash", "age"))
VALUES = [[1.5, -2.0], [1234.0, 0.25]]


def saved(array, save=np.save):
    stream = io.BytesIO()
    save(stream, array)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "1.5,-2\n1234,.25\n"),
        ("a.csv", "\ufeff1.5, \N{MINUS SIGN}2\r\n\r\n1.234e3, 0.25\r\n"),
        ("a.csv", "1,5;-2\n1234;0,25\n"),
        ("a.csv", "Title;;\n\na, kg;b;target\n1,5;-2;1\n1234;0,25;2\n;;\n"),
        ("a.csv", '"a","b"\n"1,5","-2"\n"1234","0,25"\n'),
        ("a.csv", ",0,1\n0,1.5,-2\n1,1234,0.25\n"),
        ("a.csv", "x,y\n1.5,-2\n1234,0.25\n"),
        ("a.csv", "a,b,y\n1.5,-2,0\n1234,0.25,1\n"),
        ("a.tsv", "1,5\t-2\t\n1234\t0,25\t\n"),
        ("a.txt", "# made by numpy\n1.5  -2\n 1234 0.25\n"),
        ("a.jsonl", "[1.5, -2]\n[1234, 0.25]\n"),
        ("a.jsonl", '{"a": 1.5, "b": -2}\n{"b": "0.25", "a": 1234}\n'),
        ("a.jsonl", '{"x": [1.5, -2], "label": 0}\n{"x": [1234, 0.25], "label": 1}\n'),
        ("a.npy", saved(np.array(VALUES, ">f4"))),
        ("a.npy", saved(np.asfortranarray(VALUES))),
        ("a.npz", saved(np.array(VALUES), np.savez_compressed)),
        ("a.npz", saved(np.asfortranarray(VALUES), np.savez)),
    ],
)
def test_usual_forms_read_alike(read, name, content):
    inputs = read(content, TWO, name).inputs
    assert inputs.dtype == np.float64
    assert inputs.tolist() == VALUES


@settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.lists(st.tuples(*[st.floats(-1e38, 1e38)] * 2), min_size=1), st.booleans())
def test_numbers_are_read_exactly_with_either_mark(read, rows, commas):
    content = "a,b\n" + "".join(f"{a!r},{b!r}\n" for a, b in rows)
    if commas:
        content = content.replace(",", ";").replace(".", ",")
    assert read(content, TWO).inputs.tolist() == list(map(list, rows))


def test_features_are_matched_by_name(read):
    chunk = read("id,AGE,Fly Ash ,target\nx,28,1.5,9\n", NAMED, keep=("age",))
    assert (chunk.inputs.tolist(), chunk.labels) == ([[1.5, 28]], ["9"])
    assert chunk.kept == {"age": ["28"]}
    assert read("1.5,28\n", NAMED).inputs.tolist() == [[1.5, 28]]
    assert read('{"age": 28, "fly_ash": 2}', NAMED, "a.jsonl", keep=("age",)).inputs[0, 0] == 2
    with pytest.raises(EdgeuqError, match="no column for the model's features 'fly_ash'"):
        read("age,slag\n1,2\n", NAMED)


def test_flat_columns_take_the_models_shape(read):
    assert read("1,2,3,4\n", NumberReader((1, 2, 2))).inputs.tolist() == [[[[1, 2], [3, 4]]]]
    assert read("1,2,3,4,5,6\n", NumberReader((None, 2))).inputs.shape == (1, 3, 2)


@pytest.mark.parametrize(
    ("stored", "wanted", "result"),
    [
        ((4,), (4,), (1, 4)),
        ((5,), (1,), (5, 1)),
        ((5, 3, 3), (1, 3, 3), (5, 1, 3, 3)),
        ((7, 2), (None, 2), (1, 7, 2)),
        ((5000, 7, 2), (None, 2), (5000, 7, 2)),
    ],
)
def test_array_shapes(read, stored, wanted, result):
    array = np.arange(np.prod(stored)).reshape(stored)
    inputs = read(saved(array), NumberReader(wanted), "a.npy").inputs
    np.testing.assert_array_equal(inputs, array.reshape(result).astype(float), strict=True)


def test_axes_in_another_order_are_not_scrambled(read):
    with pytest.raises(EdgeuqError, match=r"shape \[3, 4, 4\], but the rows have shape \[4, 4, 3"):
        read(saved(np.zeros((2, 4, 4, 3))), NumberReader((3, 4, 4)), "a.npy")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a,b\n1,2\n3,nan\n", "Row 2, column 'b': 'nan' is not a finite number"),
        ("a.csv", "a,b\n-inf,2\n", "Row 1, column 'a': '-inf' is not a finite"),
        ("a.csv", "a,b\n1,1e39\n", "Row 1, column 'b': '1e39' is too large for float32"),
        ("a.csv", "1,\n3,4\n", "Row 1, column '2': the value is missing"),
        ("a.csv", "1,abc\n3,4\n", "Row 1, column '2': 'abc' is not"),
        ("a.csv", "NA,NA\n3,4\n", "Row 1, column '1': 'NA' is not"),
        ("a.csv", "1.234,5;2.345,6\n3;4\n", "Row 1, column '1': '1.234,5' is ambiguous"),
        ("a.csv", "a;b\n1,5;2,5\n1.234;3\n", "Row 2, column 'a': '1.234' is ambiguous"),
        ("a.tsv", "a\tb\n1,234\t2\n", "'1,234' is ambiguous"),
        ("a.csv", "1,2\n3\n4,5,6\n", "Row 2: line 2 has 1 cell, not 2"),
        ("a.csv", "id,a,b\n1,2,3\n", "2 numbers, but the data has 3 input columns: 'id', 'a', 'b'"),
        ("a.csv", "a,label\n1,2\n", "has 1 input column: 'a'"),
        ("a.jsonl", "[1, 2]\n[3]\n", r"Row 2: '\[3\]' is not numbers of shape \[2\]"),
        ("a.jsonl", '{"a": 1, "b": 2}\n{"a": 1}', "Row 2, column 'b': the value is missing"),
        ("a.npy", saved(np.array([[1, 2], [3, np.nan]])), "Row 2: item 2 is nan"),
        ("a.npy", saved(np.array([{}])), "holds object, not real numbers"),
        ("a.npy", saved(np.zeros((9, 2)))[:-8], "not a whole NumPy file"),
        ("a.npy", saved(np.zeros((0, 2))), "no data rows"),
        ("a.npz", saved(0, lambda file, x: np.savez(file, x=x, y=x)), "differ in length"),
    ],
)
def test_bad_input_names_its_cause(read, name, content, message):
    with pytest.raises(EdgeuqError, match=message):
        read(content, TWO, name)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0,1\n5,6\n", "may be a row, or a header"),
        ("1.234;2\n", "a point may separate thousands"),
        ("5,6\n1_000,2\n", "'1_000' is not a finite number"),
    ],
)
def test_a_reading_that_may_be_wrong_is_refused(read, content, message):
    with pytest.raises(EdgeuqError, match=message):
        read(content, TWO)


def test_names_that_cannot_be_checked_are_pointed_out(read):
    with pytest.warns(EdgeuqWarning, match="The columns 'b', 'a' are read in that order"):
        read("b,a,label\n1,2,0\n", TWO)


@pytest.mark.filterwarnings("error")
def test_no_warning_of_order_without_a_header_or_with_feature_names(read):
    assert read("1,2\n", TWO).inputs.tolist() == [[1, 2]]
    assert read("age,fly_ash\n2,1\n", NAMED).inputs.tolist() == [[1, 2]]


def test_a_second_array_in_one_file_is_not_passed_over(read):
    with pytest.raises(EdgeuqError, match="takes 32 bytes, and it has 192"):
        read(saved(np.array(VALUES)) * 2, TWO, "a.npy")


def test_skipping_across_chunks(read):
    lines = [f"{row},{'x' if row % 4096 == 0 else 0}" for row in range(1, 9001)]
    chunk = read("\n".join(lines), TWO, on_error="skip")
    assert list(chunk.errors) == [4096, 8192]
    assert len(chunk) == 8998
    assert chunk.inputs[:, 0].tolist() == chunk.numbers.tolist()


def test_parquet(read):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    table = pyarrow.table({"age": [28, None, 7], "fly_ash": [1.5, 2, 3], "text": list("abc")})
    content = saved(table, lambda file, table: parquet.write_table(table, file))
    chunk = read(content, NAMED, "a.parquet", on_error="skip")
    assert (chunk.inputs.tolist(), list(chunk.errors)) == ([[1.5, 28], [3, 7]], [2])
    assert read(content, TextReader(), "a.parquet").inputs == ["a", "b", "c"]
    with pytest.raises(EdgeuqError, match="cannot be read as Parquet"):
        read(content[:-5], NAMED, "a.parquet")


def test_decimal_mark_holds_across_chunks(read):
    with pytest.raises(EdgeuqError, match="Row 5001, column '1': '1,5' is ambiguous"):
        read("0.5\t1\n" * 5000 + "1,5\t2\n", TWO, "a.tsv")
