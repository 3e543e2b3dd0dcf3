"""No cell without a real value is read as one, and no key is lost."""

import io
import json
import sys
import zipfile

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

import edgeuq
from edgeuq import RowError
from edgeuq.modalities.sources import read_all, read_chunks
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.modalities.text.reader import TextReader
from edgeuq.tables.labels import match_labels
from tests.stored_bundles import NUMBERS
from tests.tables.writers import saved

TEXT, AB = TextReader(), NumberReader((2,), ("a", "b"))


def workbook(rows, merged=(), **changes):
    """`changes` are pairs of what the XML has, and of what another program writes there."""
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(saved(book.save))) as old, zipfile.ZipFile(stream, "w") as new:
        for name in old.namelist():
            content = old.read(name).replace(b"<v></v>", b"<v/>").replace(b"<v />", b"<v/>")
            for before, after in changes.values():
                content = content.replace(before, after)
            new.writestr(name, content)
    return stream.getvalue()


def test_a_formula_counts_only_where_it_was_computed(read):
    rows, zero = [["a", "b"], [1, "=A2-1"]], (b"<v/>", b"<v>0</v>")
    for changes in ({}, {"value": zero}):
        with pytest.raises(RowError, match="Row 1, column 'b': its formula has not been computed"):
            read(workbook(rows, **changes), AB, "a.xlsx")
    by_excel = workbook(rows, value=zero, flag=(b'fullCalcOnLoad="1"', b""))
    assert read(by_excel, AB, "a.xlsx").inputs.tolist() == [[1, 0]]
    unused = workbook([["a", "b", "sum", "ratio"], [1, 2, "=A2+B2", "#DIV/0!"]])
    assert read(unused, AB, "a.xlsx").inputs.tolist() == [[1, 2]]


@pytest.mark.parametrize("cell", ["#N/A", "#REF!", '=UPPER("a")'])
@pytest.mark.parametrize("column", [0, 1])
def test_an_error_or_a_formula_is_no_text_and_no_label(read, cell, column):
    rows = [["text", "label"], ["fine", "x"], ["dull", "y"], ["good", "x"]]
    rows[2][column] = cell
    found = read(workbook(rows), TEXT, "a.xlsx", on_error="skip")
    assert found.inputs == ["fine", "good"] and rows[0][column] in found.errors[2]


def test_merged_cells_have_the_value_that_they_show(read):
    rows = [["Readings"], ["a", "b", "label"], [1, 2, "x"], [3, 4], [5, None, "y"]]
    found = read(workbook(rows, ["A1:C1", "C3:C4", "A5:B5"]), AB, "a.xlsx")
    assert (found.inputs.tolist(), found.labels) == ([[1, 2], [3, 4], [5, 5]], ["x", "x", "y"])


def test_a_strict_workbook_is_named(read):
    main = b"schemas.openxmlformats.org/spreadsheetml/2006/main"
    links = b"schemas.openxmlformats.org/officeDocument/2006/relationships"
    content = workbook(
        [["a", "b"], [1, 2]],
        main=(main, b"purl.oclc.org/ooxml/spreadsheetml/main"),
        links=(links, b"purl.oclc.org/ooxml/officeDocument/relationships"),
    )
    with pytest.raises(RowError, match=r"Strict.*Save it again"):
        read(content, AB, "a.xlsx")


@pytest.mark.parametrize(("key", "matters"), [("text_pair", 1), ("label", 1), ("remark", 0)])
def test_a_late_key_is_refused_where_it_would_count(read, key, matters):
    content = '{"text": "good"}\n' * 5000 + json.dumps({"text": "good", key: "bad"})
    found = read(content, TextReader(pairs=True), "a.jsonl", on_error="skip")
    assert len(found) == 5001 - matters and (key in found.errors.get(5001, "")) == matters


@pytest.mark.parametrize("form", ["%s\n%s", "[%s,\n%s]"])
def test_a_key_with_two_values_is_refused(read, form):
    with pytest.raises(RowError, match="the key 'a' two values"):
        read(form % ('{"a": 1, "b": 2}', '{"a": 1, "b": 2, "a": 3}'), AB, "a.json")


@pytest.mark.parametrize("label", ["-1", "NA", "#N/A", "nan", "null", "<NA>", "?"])
def test_a_placeholder_is_a_missing_label_unless_the_model_has_it(label):
    with pytest.raises(RowError, match="Row 8: the label is missing"):
        match_labels(["ok", label], np.array([7, 8]), ["ok", "fault"], strict=False)
    assert match_labels([label], np.array([7]), ["ok", label]).tolist() == [1]


@pytest.mark.parametrize("second", [{"labels": None}, {}])
def test_null_is_not_an_empty_list_of_labels(tmp_path, second):
    rows = [{"a": 1, "b": 2} | more for more in ({"labels": []}, second)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(RowError, match="Row 2, column 'labels': the labels are missing"):
        read_all(tmp_path / "a.jsonl", AB, several=["hot", "loud"])


def test_spaces_part_cells_that_are_not_all_numbers(read):
    content = "P1_X  0.5  2   cp\nP2_X  1.5  3   im\n"
    found = read(content, AB, "a.data", header=False, label_column="4", keep=("1",))
    assert (found.inputs.tolist(), found.labels) == ([[0.5, 2], [1.5, 3]], ["cp", "im"])


def test_parquet_gives_small_chunks_of_the_columns_in_use(tmp_path, read, monkeypatch):
    texts = pyarrow.DictionaryArray.from_arrays(np.zeros(400, np.int32), ["x" * 50_000])
    times = pyarrow.array(range(400), pyarrow.timestamp("ns"))
    table = pyarrow.table({"text": texts, "at": times, "b": np.ones(400), "a": np.zeros(400)})
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert [len(chunk) for chunk in read_chunks(path, AB)] == [400]
    sizes = [len(chunk) for chunk in read_chunks(path, TEXT)]
    assert sum(sizes) == 400 and max(sizes) <= 32
    found = read(path.read_bytes(), AB, "b.parquet", keep=("at",))
    assert found.inputs[0].tolist() == [0, 1] and found.kept["at"][1].endswith(".000000001")


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_the_header_of_a_joined_file_is_no_text(read, mark):
    found = read(f"id,text\n1,fine\n{mark}id,text\n2,text\n", TEXT, on_error="skip")
    assert found.inputs == ["fine", "text"] and "repeats the header" in found.errors[2]


def test_an_underscore_makes_no_number_in_a_list_or_in_memory(read):
    with pytest.raises(RowError, match="Row 2"):
        read('[1, "2"]\n["1_000", 2]\n', AB, "a.jsonl")
    model = edgeuq.load(NUMBERS)
    for rows in ([["1_000", 1, 1, 1]], [{"a": "1_000", "b": 1, "c": 1, "d": 1}]):
        with pytest.raises(RowError, match="1_000"):
            model.score(rows)
