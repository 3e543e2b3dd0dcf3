"""Files as pandas, NumPy, R and Excel save them, where a row or a name could be lost."""

import json
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest

from edgeuq import limits
from edgeuq.errors import EdgeuqError, EdgeuqWarning, RowError
from edgeuq.modalities.sources import read_all
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.modalities.text.reader import TextReader
from edgeuq.tables.labels import match_labels
from edgeuq.tasks.multi_label.labels import read_label_lists
from edgeuq.tasks.regression import parse_targets
from tests.tables.writers import saved

pytestmark = pytest.mark.filterwarnings("error::edgeuq.errors.EdgeuqWarning")

TEXT = TextReader()
ABC = NumberReader((3,), ("a", "b", "c"))
THREE = NumberReader((3,))
TEXTS = ["review", "a bore", "fine"]
X = np.array([[1.5, 2, 3], [4, 5, 6]])


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    return saved(book.save)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", ",review body\n0,review\n1,a bore\n2,fine\n"),
        ("a.txt", ",review body\n0,review\n1,a bore\n2,fine\n"),
        ("a.tsv", "\treview body\n7\treview\n1\ta bore\n2\tfine\n"),
        ("a.csv", ",0\n0,review\n1,a bore\n2,fine\n"),
        ("a.csv", ",words,label\n0,review,x\n1,a bore,y\n2,fine,x\n"),
        ("a.csv", '"","x"\n"1","review"\n"2","a bore"\n"3","fine"\n'),
        ("a.txt", '"x"\n"1" "review"\n"2" "a bore"\n"3" "fine"\n'),
        ("a.csv", ",Title\nid,text\n0,review\n1,a bore\n2,fine\n"),
        ("a.xlsx", saved(pd.DataFrame({"review body": TEXTS}).to_excel)),
        ("a.json", json.dumps(TEXTS)),
    ],
    ids=range(10),
)
def test_an_index_beside_one_column_costs_no_row(read, name, content):
    assert read(content, TEXT, name).inputs == TEXTS


def test_no_row_under_an_unnamed_index_is_taken_for_the_header(read):
    assert read(",words\n0,fine\n1,a;text\n", TEXT).inputs == ["fine", "a;text"]


def test_a_row_that_only_resembles_a_saved_table_is_one_row(read):
    assert read('{"text": "a", "data": [{"text": "b"}]}', TEXT, "a.json").inputs == ["a"]
    assert read('"text"\n"Hi," she\n', TEXT, "a.tsv").inputs == ['"Hi," she']
    assert read("top marks\n10 10\n", TEXT, header=False).inputs == ["top marks", "10 10"]


def test_a_header_that_may_be_a_title_is_not_guessed(read):
    content = ",review body\nx,review\ny,fine\n"
    with pytest.raises(RowError, match=r"header could be .* --text-column"):
        read(content, TEXT)
    assert read(content, TEXT, text_column="review body").inputs == ["review", "fine"]
    with pytest.raises(RowError, match="--no-header"):
        read(",a fine film\n,a dull one\n", TEXT)


@pytest.mark.parametrize("delimiter", [" ", ",", "\t", ";"])
@pytest.mark.parametrize("header", ["c a b", "c,a,b", "C, A, B", "run 7\nc a b", "columns: c a b"])
def test_savetxt_is_read_by_name(read, header, delimiter):
    content = saved(np.savetxt, X[:, [2, 0, 1]], header=header, delimiter=delimiter, footer="end")
    assert read(content, ABC, "a.txt").inputs.tolist() == X.tolist()


def test_other_comments_above_numbers(read):
    for header in ("made by numpy", "a [m] b [s] c [kg]", "a run of the rig"):
        assert read(saved(np.savetxt, X, header=header), ABC).inputs.tolist() == X.tolist()
    content = saved(np.savetxt, X, header="c [kg] a [m] b [s]")
    with pytest.raises(RowError, match=r"in another order.*--no-header"):
        read(content, ABC)
    assert read(content, ABC, header=False).inputs.tolist() == X.tolist()
    with pytest.raises(RowError, match="no column for the model's features 'b'"):
        read(saved(np.savetxt, X, header="c a x"), ABC)
    with pytest.warns(EdgeuqWarning, match="'p', 'q' are read in that order"):
        rows = read(saved(np.savetxt, X, header="target p q"), NumberReader((2,)))
    assert rows.inputs.tolist() == X[:, 1:].tolist()


@pytest.mark.parametrize("mark", "\t,;|")
def test_a_label_on_each_line_is_not_scored_as_text(read, mark):
    content = "".join(f"{text}{mark}{at % 2}\n" for at, text in enumerate(TEXTS))
    with pytest.raises(RowError, match="a tab" if mark == "\t" else "have cells") as refusal:
        read(content, TEXT, "a.txt")
    assert "--no-header --text-column N" in str(refusal.value)
    assert read(content, TEXT, "a.txt", header=False, text_column="1").inputs == TEXTS
    assert read(content, TEXT, "a.txt", input_format="text").inputs == content.splitlines()


def test_a_lone_name_above_lines_of_text_is_refused(read):
    with pytest.raises(RowError, match=r"'text', may be a header.*--input-format tsv"):
        read("text\nwell, fine\n", TEXT, "a.txt")
    assert read("text\nwell, fine\n", TEXT, "a.txt", header=False).inputs == ["text", "well, fine"]
    assert read("text\nwell, fine\n", TEXT, "a.txt", input_format="tsv").inputs == ["well, fine"]


def test_prose_with_a_tab_or_commas_stays_text(read):
    lines = ["\tindented, too", "a\ttab, once", "well, fine", "[Verse 1], again"]
    for order in (lines, lines[::-1]):
        assert read("\n".join(order), TEXT, "a.txt").inputs == order


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.csv", "a,b,c\n1.5,2,3\n,,\n\n4,5,6\n,,\n,,\n", "Line 3"),
        ("a.csv", '1.5,2,3\n"","",""\n4,5,6\n', "Line 2"),
        ("a.tsv", "1.5\t2\t3\n\t\t\n4\t5\t6\n\t\t\n", "Line 2"),
        ("a.xlsx", workbook([list("abc"), [1.5, 2, 3], [], [4, 5, 6], [" "]]), "Sheet row 3"),
    ],
    ids=range(4),
)
def test_an_empty_row_between_others_is_named_or_keeps_its_place(read, name, content, line):
    with pytest.warns(EdgeuqWarning, match=f"{line} has only empty cells") as warned:
        rows = read(content, ABC, name)
    assert (rows.numbers.tolist(), rows.inputs.tolist(), len(warned)) == ([1, 2], X.tolist(), 1)
    rows = read(content, ABC, name, on_error="skip")
    assert (rows.numbers.tolist(), rows.inputs.tolist()) == ([1, 3], X.tolist())
    assert rows.errors == {2: "Row 2: it is empty. Fill it in."}


@pytest.mark.parametrize(
    ("content", "bad"),
    [
        (",,\n1,2,3\n", 1),
        ("\t\t\n1\t2\t3\n", 1),
        ("#N/A,#N/A,#N/A\n1,2,3\n", 1),
        ("1,2,3\n" * 4095 + ",,\n" + "1,2,3\n" * 5000, 4096),
    ],
    ids=range(4),
)
def test_a_missing_row_at_the_start_of_a_file_or_the_end_of_a_chunk(read, content, bad):
    rows = read(content, THREE, on_error="skip")
    assert (list(rows.errors), len(rows)) == ([bad], content.count("\n") - 1)


def test_a_lone_columns_empty_cell_is_a_row(read):
    rows = read("text\nfine\n\ndull\n\n", TEXT, on_error="skip")
    assert (rows.numbers.tolist(), list(rows.errors)) == ([1, 3], [2])


def test_many_empty_rows_bring_few_warnings(read):
    with pytest.warns(EdgeuqWarning) as warned:
        read(",,\n,,\n1,2,3\n" * 50, THREE)
    assert len(warned) == 5 and "Lines 1 to 2" in str(warned[0].message)


@pytest.mark.parametrize(
    "content", ["True,False,TRUE\n0,1.5,false\n", "true;false;true\n0;1,5;FALSE\n"]
)
def test_true_and_false_are_one_and_zero(read, content):
    assert read(content, THREE).inputs.tolist() == [[1, 0, 1], [0, 1.5, 0]]
    written, numbers = ["True", "FALSE"], np.array([1, 2])
    assert parse_targets(written, numbers).tolist() == [1, 0]
    assert match_labels(written, numbers, ["ok", "worn"]).tolist() == [1, 0]
    assert match_labels(written, numbers, ["1", "0"]).tolist() == [0, 1]
    assert match_labels(written, numbers, ["true", "false"]).tolist() == [0, 1]


@pytest.mark.parametrize("separator", ";\t")
def test_a_target_has_the_decimal_mark_of_its_file(read, separator):
    def targets(*lines):
        rows = read("\n".join(["a;b;c;target", *lines]).replace(";", separator), ABC)
        return parse_targets(rows.labels, rows.numbers).tolist()

    with pytest.raises(RowError, match=r"Row 2, label column: '1\.234' is ambiguous"):
        targets("1,5;2;3;7", "1;2;3;1.234")
    with pytest.raises(RowError, match=r"Row 1, label column: '1\.234' is ambiguous"):
        targets("1;2;3;1.234", *["1;2;3;4"] * 5000, "1,5;2;3;7")
    with pytest.raises(RowError, match="'1,234' is ambiguous"):
        targets("1.5;2;3;1,234")
    assert targets("1,5;2;3;1,234") == targets("1.5;2;3;1.234") == [1.234]
    rows = read("a;b;c;label\n1,5;2;3;1.234\n".replace(";", separator), ABC)
    assert match_labels(rows.labels, rows.numbers, ["1.100", "1.234"]).tolist() == [1]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_is_known_by_its_mark(read, encoding):
    content = "\ufefftext\tlabel\r\nné\t1\r\n".encode(encoding)
    assert read(content, TEXT, "a.txt").inputs == ["né"]


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        ({"X": X, "y": [1, 0]}, {}),
        ({"y": [["1"], ["0"]], "x": np.asfortranarray(X)}, {}),
        ({"data": X, "target": [b"1", b"0"], "target_names": list("pqr"), "w": X}, {}),
        ({"X": X[:, ::-1], "y": [1, 0], "feature_names": list("cba")}, {}),
        ({"c": X[:, 2], "a": X[:, 0], "b": X[:, 1], "label": [1, 0]}, {}),
        ({"arr_0": X, "arr_1": [1, 0]}, {"label_column": "arr_1"}),
    ],
)
def test_an_npz_gives_rows_and_labels(read, arrays, options):
    rows = read(saved(np.savez, **arrays), ABC, "a.npz", **options)
    assert (rows.inputs.tolist(), rows.labels) == (X.tolist(), ["1", "0"])


def test_an_npz_stays_in_step_across_chunks(read):
    inputs = np.arange(18_000).reshape(-1, 2)
    content = saved(np.savez_compressed, X=inputs, y=inputs[:, 0], id=inputs[:, 1])
    rows = read(content, NumberReader((2,), ("x", "y")), "a.npz", keep=("id",))
    assert rows.inputs.tolist() == [
        list(x) for x in zip(map(int, rows.labels), rows.kept["id"], strict=True)
    ]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": X, "y": [1, 0, 1]}, r"differ in length: 'X \[2, 3\]', 'y \[3\]'"),
        ({"X_train": X, "X_test": X}, "Several arrays could hold the inputs"),
        ({"X": X, "y": np.array(["a", None])}, r"'y' holds object.*astype\(str\)"),
        ({}, "there are none"),
    ],
)
def test_an_npz_that_is_not_one_table_is_refused(read, arrays, message):
    with pytest.raises(RowError, match=message):
        read(saved(np.savez, **arrays), ABC, "a.npz")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "a,b,c,labels\n1.5,2,3,p;q\n4,5,6,\n"),
        ("a.csv", "a,b,c,q,p\n1.5,2,3,True,1\n4,5,6,0,False\n"),
        ("a.npz", saved(np.savez, X=X, y=[[1, 1], [0, 0]])),
        ("a.xlsx", workbook([["a", "b", "c", "labels"], [1.5, 2, 3, "p;q"], [4, 5, 6]])),
        ("a.json", '[{"x": [1.5, 2, 3], "labels": ["p", "q"]}, {"x": [4, 5, 6], "labels": []}]'),
    ],
    ids=range(5),
)
def test_several_labels_a_row(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    rows = read_all(tmp_path / name, ABC, several=("p", "q"))
    assert rows.inputs.tolist() == X.tolist()
    assert read_label_lists(rows.labels, rows.numbers, ("p", "q"))[0].tolist() == [[1, 1], [0, 0]]


@pytest.mark.parametrize(
    ("content", "shape", "expected"),
    [
        ("[[1, 2], [3, 4]]", (2,), [[1, 2], [3, 4]]),
        ("[[1, 2],\n [3, 4]\n]", (2,), [[1, 2], [3, 4]]),
        ("[[1, 2]\n,[3, 4]]", (2,), [[1, 2], [3, 4]]),
        ("[[1, 2], [3, 4]]", (2, 2), [[[1, 2], [3, 4]]]),
        ("[1, 2]\n[3, 4]", (2,), [[1, 2], [3, 4]]),
        ("[1, 2]", (2,), [[1, 2]]),
        ("[1, 2]", (1,), [[1], [2]]),
        ('{\n "x": [1, 2]\n}', (2,), [[1, 2]]),
    ],
)
def test_a_json_array_is_told_from_a_row(read, content, shape, expected):
    for name in ("a.json", "a.jsonl"):
        assert read(content, NumberReader(shape), name).inputs.tolist() == expected


def test_a_json_array_on_one_line_may_be_longer_than_a_row(read):
    texts = [f"{at} " + "long " * 400 for at in range(limits.MAX_ROW_CHARACTERS // 2000 + 1)]
    assert read(json.dumps([{"text": text} for text in texts]), TEXT, "a.json").inputs == texts


def test_a_workbook(read):
    rows = [["Reviews, 2024"], [], ["text", "label"], ['a\t"b"\nc', True, "see me"], [42, 0]]
    found = read(workbook(rows), TEXT, "a.xlsx")
    assert (found.inputs, found.labels) == (['a\t"b"\nc', "42"], ["True", "0"])
    with pytest.warns(EdgeuqWarning, match="Only the sheet 'Sheet1' is read, not 'Sheet2'"):
        assert read(workbook(X.tolist(), rows), THREE, "a.xlsx").inputs.tolist() == X.tolist()
    with pytest.warns(EdgeuqWarning, match="Only the sheet 'Sheet2' is read, not 'Sheet1'"):
        assert read(workbook(rows, X.tolist()), THREE, "a.xlsx").inputs.tolist() == X.tolist()
    with pytest.raises(RowError, match="Row 1, column 'c': its formula has not been computed"):
        read(workbook([list("abc"), [1, 2, "=A2+B2"]]), ABC, "a.xlsx")
    with pytest.raises(RowError, match="'Sheet1', 'Sheet2' all have the model's columns"):
        read(workbook(rows, rows), TEXT, "a.xlsx")
    with pytest.raises(RowError, match="no data rows"):
        read(workbook([]), TEXT, "a.xlsx")


def test_a_workbook_without_its_extra(read, monkeypatch):
    content = workbook([["text"], ["fine"]])
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(EdgeuqError, match=r'pip install "\.\[xlsx\]"'):
        read(content, TEXT, "a.xlsx")
