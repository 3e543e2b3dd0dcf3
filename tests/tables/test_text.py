import csv
import gzip
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from edgeuq import limits
from edgeuq.errors import EdgeuqError
from edgeuq.modalities.sources import read_all, read_chunks
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.modalities.text.reader import TextReader

TEXT = TextReader()
PAIRS = TextReader(pairs=True)
CLEAN = 'text,label\n"fine, né",1\nNA,0\n007,1\n'
seeded = settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.csv", CLEAN.replace("\n", "\r").rstrip()),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("a.csv", "Film reviews,\n\n" + CLEAN + "\n,\n  \n"),
        ("a.csv", "Exported:,today\n\n" + CLEAN),
        ("a.csv", "sep=;\nLabel ;Review Text\n1;fine, né\n\n0;NA\n1;007"),
        ("a.csv", 'id, text, label\n1, "fine, né", 1\n2, NA, 0\n3, 007, 1\n'),
        ("a.csv", CLEAN.replace("\n", ",\n")),
        ("a.tsv", "sentence\tlabel\nfine, né\t1\nNA\t0\n007\t1\n"),
        ("a.txt", CLEAN),
        (
            "a.jsonl",
            '{"text": "fine, n\\u00e9", "label": 1}\n\n{"label": 0, "text": "NA"}\n'
            '{"text": "007", "label": "1", "extra": null}',
        ),
    ],
)
def test_usual_forms_read_alike(read, name, content):
    chunk = read(content, TEXT, name)
    assert chunk.inputs == ["fine, né", "NA", "007"]
    assert chunk.labels == ["1", "0", "1"]
    assert chunk.numbers.tolist() == [1, 2, 3]


def test_text_lines_are_taken_as_written(read):
    chunk = read('Review, please\n\n"quoted \u2028 null \n', TEXT, "a.txt")
    assert chunk.inputs == ["Review, please", '"quoted \u2028 null ']
    assert chunk.labels is None


def test_long_cell_with_line_breaks_is_read_whole(read):
    text = ("a line of a long post\n" * 100_000)[:1_600_983]
    assert read(f'text,label\n"{text}",1\nnext,0\n', TEXT).inputs == [text, "next"]


@pytest.mark.filterwarnings("ignore::edgeuq.errors.EdgeuqWarning")
@seeded
@given(st.lists(st.text("ab ,;\t\n\"'é#").filter(str.strip), min_size=1), st.booleans())
def test_whatever_csv_and_json_write_is_read_back(read, texts, text_first):
    stream = io.StringIO()
    rows = [("text", "label"), *((text, "1") for text in texts)]
    csv.writer(stream).writerows(row if text_first else row[::-1] for row in rows)
    assert read(stream.getvalue(), TEXT).inputs == texts
    assert read("\n".join(map(json.dumps, texts)), TEXT, "a.jsonl").inputs == texts


@pytest.mark.filterwarnings("ignore::edgeuq.errors.EdgeuqWarning")
@seeded
@given(
    st.lists(st.sampled_from([*'\n\n,,;\t"[]{} #', "text", "label", "1", "2.5", "null", "\0"])),
    st.sampled_from(["a.csv", "a.tsv", "a.jsonl", "a.txt"]),
    st.sampled_from([TEXT, NumberReader((2,)), NumberReader((None,))]),
    st.booleans(),
)
def test_any_content_is_read_or_refused_with_a_message(read, pieces, name, spec, header):
    try:
        chunk = read("".join(pieces), spec, name, on_error="skip", header=header)
    except EdgeuqError:
        return
    rows = sorted([*chunk.numbers, *chunk.errors])
    assert rows == list(range(1, len(rows) + 1))


def test_quotes_in_a_tsv_do_not_merge_rows(read):
    texts = ['"opens', "plain", 'closes"', '"Hi," she said']
    for row in ("{}\t1\n", "1\t{}\n"):
        content = row.format("text").replace("1", "label") + "".join(map(row.format, texts))
        assert read(content, TEXT, "a.tsv").inputs == texts


@pytest.mark.parametrize("content", ['text\ty\n"a\n""b"""\t1\n', 'y\ttext\n1\t"a\n""b"""\n'])
def test_a_quoted_tsv_cell_may_span_lines(read, content):
    assert read(content, TEXT, "a.tsv").inputs == ['a\n"b"']


def test_stray_quotes_that_pair_up_are_refused(read):
    with pytest.raises(EdgeuqError, match=r"Lines 2 to 4 are one row.*each looks like a row"):
        read('text,label\n"so good,1\nbad,0\na 7",1\n', TEXT)


@pytest.mark.parametrize("text", ["Great\nWell, ok", "Dear Sir,\nthanks", "a,b\nc", "a\nb,c"])
@pytest.mark.parametrize("order", [["id", "text"], ["text", "id"]])
def test_texts_of_several_lines_are_no_stray_quotes(read, text, order):
    import pandas

    assert read(
        pandas.DataFrame({"id": [7], "text": [text]})[order].to_csv(index=False), TEXT
    ).inputs == [text]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"open,1\nb,0\n', "quote on line 2 runs on to line 3"),
        ("a.csv", 'text,label\n"open,1\n"b, c",0\n', "quote on line 2 runs on to line 3"),
        ("a.csv", 'text,label\na,1\n"b" c,0\n', "Row 2: line 3 has a stray quote"),
        ("a.csv", "text,label\na, b,1\n", "Row 1: line 2 has 3 cells, not 2"),
        ("a.csv", "text,label\na,1\n,0\n", "Row 2, column 'text': the text is missing"),
        ("a.csv", 'text\na\n""\n', "Row 2, column 'text': the text is missing"),
        ("a.csv", "text,label\na,\n", "Row 1, column 'label': the label is missing"),
        ("a.csv", "a fine film\na dull one\n", "--no-header"),
        ("a.csv", "note,label\nx,1\n\ntext,0\n", "--text-column"),
        ("a.csv", "text,review\na,b\n", "'text', 'review'. Choose one with --text-column"),
        ("a.csv", "text,label,class\na,1,2\n", "Choose one with --label-column"),
        ("a.csv", "text,text_pair\na,b\n", "takes no pairs"),
        ("a.csv", "text,label\n", "no data rows"),
        ("a.txt", "\n \n", "no data rows"),
        ("a.csv", "text\nok\nné\n".encode("cp1252"), "Line 3 is not utf-8 text.*--encoding"),
        ("a.csv", CLEAN.encode("utf-16-le"), "--encoding"),
        ("a.json", '\n[\n  {\n    "text": "a"\n  },\n', "not valid JSON: .* line 5"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut short"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "Row 2: it is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}\n', "Row 2, column 'text': '7' is not text"),
        ("a.jsonl", '{"text": "\\ud800"}', "surrogate"),
        ("a.json", '[{"text": "a"}, 7]', "Row 2: it is not a JSON object"),
        ("a.xlsx", "PK", "as an Excel workbook"),
        ("a.xls", "", "as CSV"),
        ("a.png", "", "takes text input"),
    ],
)
def test_bad_input_names_its_cause(read, name, content, message):
    with pytest.raises(EdgeuqError, match=message):
        read(content, TEXT, name)


def test_missing_file_is_named(tmp_path):
    with pytest.raises(EdgeuqError, match=r"Cannot read .*absent\.csv"):
        read_all(tmp_path / "absent.csv", TEXT)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_named_encoding(read, encoding):
    assert read(CLEAN.encode(encoding), TEXT, encoding=encoding).inputs[0] == "fine, né"


@pytest.mark.parametrize("header", ["text,Text Pair", "sentence1,sentence2", "Premise,hypothesis"])
def test_pairs(read, header):
    assert read(f"{header}\na,b\n", PAIRS).inputs == [("a", "b")]


def test_flags_name_columns(read):
    chunk = read("q,r,gold\na,b,c\n", PAIRS, text_column="R", pair_column="q", label_column="gold")
    assert (chunk.inputs, chunk.labels) == ([("b", "a")], ["c"])
    chunk = read("1;a\n0;b\n", TEXT, header=False, label_column="1")
    assert (chunk.inputs, chunk.labels) == (["a", "b"], ["1", "0"])
    assert read("text,text_pair\na,b\n", TEXT, text_column="text").inputs == ["a"]


def test_skipped_rows_keep_their_numbers_and_kept_cells(read):
    content = "id,text,label\na,one,1\nb,,0\nragged\nd,four,0\ne,,1\nf,six,1\n"
    chunk = read(content, TEXT, keep=("id",), on_error="skip", limit=2)
    assert (chunk.numbers.tolist(), chunk.inputs, chunk.labels) == (
        [1, 4],
        ["one", "four"],
        list("10"),
    )
    assert chunk.kept == {"id": ["a", "b", None, "d"]}
    assert list(chunk.errors) == [2, 3]


@pytest.mark.parametrize("piece", ["x" * 1000, "x" * 999 + "\n"])
def test_a_row_past_the_limit_is_refused_before_its_end(read, piece):
    content = 'text\n"' + piece * (limits.MAX_ROW_CHARACTERS // 1000 + 3000)
    with pytest.raises(EdgeuqError, match="line 2 is longer than the limit"):
        read(content.encode() + b"\xff", TEXT)  # reading to the end would fail in another way


def test_chunks_are_bounded_in_rows_and_bytes(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("short\n" * 9000 + ("long" * 25_000 + "\n") * 40)
    chunks = list(read_chunks(path, TEXT))
    assert [len(chunk) for chunk in chunks[:2]] == [4096, 4096]
    assert max(sum(map(len, chunk.inputs)) for chunk in chunks) < 1_200_000
    assert chunks[-1].numbers[-1] == 9040
    fractions = [chunk.fraction_read for chunk in chunks]
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["20newsgroups/validation.csv.gz", "sst2/validation.csv"])
def test_data_folder_matches_the_csv_module(data_folder, name):
    chunk = read_all(data_folder / name, TEXT)
    with (gzip.open if name.endswith(".gz") else open)(
        data_folder / name, "rt", encoding="utf-8"
    ) as f:
        rows = list(csv.reader(f))[1:]
    assert list(map(list, zip(chunk.inputs, chunk.labels, strict=True))) == rows
