import io
import json
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from edgeuq.errors import EdgeuqError
from edgeuq.tables import Rows
from edgeuq.tables.formats.cells import csv_reader
from edgeuq.tables.results.lines import ResultRows
from edgeuq.tables.results.terminal import TerminalTable
from edgeuq.tables.results.writer import open_results

LABELS = ["no", '5% "yes"']
FIELDS = {
    "prediction": np.array(LABELS),
    "uncertainty": np.array([1.234567e-12, 0.5], np.float32),
    "probabilities": np.array([[0.75, 0.25], [np.nan, 1.0]]),
    "set": np.array([[True, True], [False, False]]),
    "defer": np.array([False, True]),
    "exit": np.array([2, 6]),
}
CHUNK = Rows(np.array([1, 3]), ["good", "bad"], None, {"id": ["a", "b", "c"]}, {2: "Why."})


@pytest.fixture
def written(tmp_path):
    def written(form, *writes, labels=LABELS):
        with open_results(tmp_path / "out", form, labels, skips=True) as writer:
            for chunk, fields in writes:
                writer.write(chunk, fields)
        return (tmp_path / "out").read_bytes().decode()

    return written


def kept(**columns):
    count = len(next(iter(columns.values())))
    chunk = Rows(np.arange(1, count + 1), np.zeros((count, 1)), kept=columns)
    return chunk, {"prediction": np.full(count, -1.5)}


def csv_rows(text):
    return list(csv_reader(io.StringIO(text, newline="")))


def test_json_lines(written):
    first, second, third = map(json.loads, written("jsonl", (CHUNK, FIELDS)).splitlines())
    assert list(first.items()) == [
        ("row", 1),
        ("id", "a"),
        ("prediction", "no"),
        ("uncertainty", 1.234567e-12),
        ("probabilities", {"no": 0.75, '5% "yes"': 0.25}),
        ("set", LABELS),
        ("defer", False),
        ("exit", 2),
    ]
    assert second == {"row": 2, "id": "b", "error": "Why."}
    assert (third["id"], third["probabilities"]["no"], third["set"]) == ("c", None, [])


def test_csv(written):
    header, *rows = csv_rows(written("csv", (CHUNK, FIELDS)))
    assert ",".join(header) == 'row,id,prediction,uncertainty,p_no,p_5% "yes",set,defer,exit,error'
    assert rows == [
        ["1", "a", "no", "1.234567e-12", "0.75", "0.25", json.dumps(LABELS), "false", "2", ""],
        ["2", "b", "", "", "", "", "", "", "", "Why."],
        ["3", "c", '5% "yes"', "0.5", "", "1", "[]", "true", "6", ""],
    ]


@pytest.mark.parametrize("fields", [{}, {"prediction": np.array([])}])
def test_csv_header_is_whole_when_the_first_rows_are_skipped(written, fields):
    skipped = Rows(np.array([], int), [], errors={1: "Why."}), fields
    scored = Rows(np.array([2]), ["a"]), {"prediction": np.array([0.5])}
    assert written("csv", skipped, scored) == "row,prediction,error\n1,,Why.\n2,0.5,\n"
    assert written("csv", skipped).endswith(",Why.\n")


def test_kept_names_do_not_overwrite_results(written):
    result = json.loads(written("jsonl", kept(row=["a"], prediction=["b"], input_row=[np.nan])))
    assert result == {
        "row": 1,
        "input_input_row": "a",
        "input_prediction": "b",
        "input_row": None,
        "prediction": -1.5,
    }


def test_text_cannot_become_a_formula(written):
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1"]
    header, *rows = csv_rows(written("csv", kept(**{"=name": [*risky, "-2.5", -3]})))
    assert header[1] == "'=name"
    assert [row[1] for row in rows] == [f"'{text}" for text in risky] + ["-2.5", "-3"]
    assert rows[0][2] == "-1.5"
    label = Rows(np.array([1]), ["a"]), {"prediction": np.array(["=x"])}
    assert csv_rows(written("csv", label))[1][1] == "'=x"


@settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.lists(st.text(), min_size=1))
def test_any_kept_text_survives(written, texts):
    lines = written("jsonl", kept(note=texts)).split("\n")[:-1]
    assert [json.loads(line)["note"] for line in lines] == texts
    for row, text in zip(csv_rows(written("csv", kept(note=texts)))[1:], texts, strict=True):
        assert row[1] in (text, f"'{text}")
    assert written("table", kept(note=texts)).replace("\n", "").isprintable()


def test_table_is_aligned_and_shows_text_as_text(written):
    chunk = Rows(np.array([1, 2]), ["\x1b[31m[b]red\n", "long " * 99])
    lines = written("table", (chunk, FIELDS)).splitlines()
    assert lines[0].split() == ["row", "text", "prediction", "uncertainty", "set", "defer", "exit"]
    assert lines[1].split()[:4] == ["1", "[31m[b]red", "no", "1.235e-12"]
    assert "..." in lines[2]
    assert {len(line) for line in lines} == {100}


def test_a_failed_run_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("earlier")
    with pytest.raises(KeyboardInterrupt), open_results(path, None, LABELS, skips=True) as writer:
        writer.write(CHUNK, FIELDS)
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_suffix_that_would_mislead_is_refused(tmp_path):
    with (
        pytest.raises(EdgeuqError, match=r"\.parquet"),
        open_results(tmp_path / "a.parquet", None, []),
    ):
        pass


def test_a_pipe_gets_json_lines_after_each_chunk(monkeypatch):
    pipe = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BufferedWriter(pipe), "ascii"))
    with open_results(None, None, []) as writer:
        writer.write(*kept(id=["é"]))
        assert pipe.getvalue().decode() == '{"row": 1, "id": "é", "prediction": -1.5}\n'


@pytest.mark.parametrize(("width", "has_all"), [(100, True), (80, False)])
def test_a_narrow_terminal_leaves_out_what_other_columns_imply(width, has_all):
    doubt = np.array([0.1])
    fields = {"prediction": np.array(["late"]), "confidence": 1 - doubt, "novelty": doubt}
    fields |= {"uncertainty": doubt, "least_confidence": doubt, "defer": np.array([True])}
    fields["defer_reason"] = np.array(["uncertain"], object)
    results = ResultRows([1], {}, fields, ["my parcel is late again"])
    table = TerminalTable(["late"], width)
    (header,), (line,) = table.header(results), table.scored(results)
    assert [name in header.split() for name in ("defer", "uncertainty")] == [has_all] * 2
    assert "my parcel is late again" in line and "uncertain" in line and len(line) <= width
