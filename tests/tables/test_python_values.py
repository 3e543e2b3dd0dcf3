"""What a person would pass to `Predictor.score` is read by name, or refused."""

import io
import json
import pickle
from collections import namedtuple
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pyarrow
import pytest
import scipy.sparse

import edgeuq
from edgeuq import EdgeuqWarning, OptionError, ReadOptions, RowError
from edgeuq.bundle import open_bundle
from edgeuq.modalities.image.values import image_rows
from edgeuq.modalities.sources import read_rows, read_values
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.modalities.tabular.values import number_rows
from edgeuq.modalities.text.reader import text_rows
from edgeuq.runtime.inputs import read_given, several_labels_each
from edgeuq.scoring import score
from edgeuq.tables.rows import row_hashes
from edgeuq.tasks.multi_label.labels import read_label_lists

pytestmark = pytest.mark.filterwarnings("error::edgeuq.errors.EdgeuqWarning")

RELEASED = Path(__file__).parents[1] / "released/format-1"
BUNDLES = {"text": "text", "numbers": "numbers", "image": "image-int8"}
SKIP = ReadOptions(on_error="skip")
BGR = ReadOptions(frames="bgr")

TEXTS = ["a fine film", "dull", "text"]
REVIEWS = pd.DataFrame({"id": ["x", "y", "z"], "Review Text": TEXTS}, index=[7, 3, 5])
ROWS = np.array([[1.5, 2, 0, 4], [5, -6, 1, 8], [0, 0.25, 1, 3]])
SHUFFLED = pd.DataFrame(ROWS, columns=list("abcd"))[list("cadb")].assign(note="x")
FRAMES = np.random.default_rng(0).integers(256, size=(3, 16, 16, 3), dtype=np.uint8)

SEVERAL_ROWS = {
    "a data frame": lambda frame: frame,
    "nullable types": lambda frame: frame.convert_dtypes(),
    "dicts": lambda frame: frame.to_dict("records"),
    "a generator of dicts": lambda frame: iter(frame.to_dict("records")),
    "a Series of dicts": lambda frame: pd.Series(frame.to_dict("records")),
    "a dict of lists": lambda frame: frame.to_dict("list"),
    "a dict of Series": lambda frame: frame.to_dict("series"),
    "a dict of dicts": lambda frame: frame.to_dict(),
    "a record array": lambda frame: frame.to_records(),
    "records": lambda frame: list(frame.to_records()),
    "rows as Series": lambda frame: [row for _, row in frame.iterrows()],
    "named tuples": lambda frame: frame.rename(columns={"Review Text": "text"}).itertuples(),
    "an Arrow table": pyarrow.Table.from_pandas,
}
ONE_ROW = {
    "a Series": lambda frame: frame.iloc[0],
    "a dict": lambda frame: frame.iloc[0].to_dict(),
    "a record": lambda frame: frame.to_records()[0],
    "a named tuple": lambda frame: next(SEVERAL_ROWS["named tuples"](frame)),
}


@pytest.fixture(scope="module")
def models():
    return {kind: edgeuq.load(RELEASED / f"{name}.edgeuq") for kind, name in BUNDLES.items()}


def manifest(kind):
    return open_bundle(RELEASED / f"{BUNDLES[kind]}.edgeuq").manifest


def assert_scores_as(model, values, plain):
    np.testing.assert_array_equal(model.score(values).samples, model.score(plain).samples)


@pytest.mark.parametrize("form", [*SEVERAL_ROWS, *ONE_ROW])
def test_values_are_read_by_name(models, form):
    make, count = (SEVERAL_ROWS | ONE_ROW)[form], 1 if form in ONE_ROW else 3
    assert_scores_as(models["text"], make(REVIEWS), TEXTS[:count])
    assert_scores_as(models["numbers"], make(SHUFFLED), ROWS[:count])
    paths = pd.DataFrame({"label": [0, 1, 0], "image": [str(RELEASED / "image.png")] * 3})
    assert_scores_as(models["image"], make(paths), [RELEASED / "image.png"] * count)


def test_texts_without_names():
    by_title = pd.Series(TEXTS, index=["id", "review", "other"], name="text")
    for values in (by_title, pd.Series(TEXTS), np.array(TEXTS)[:, None], pyarrow.array(TEXTS)):
        assert text_rows(values, False) == TEXTS
    assert text_rows(pd.DataFrame({"any name": TEXTS}), False) == TEXTS
    assert text_rows(np.array("dull"), False) == ["dull"]


def test_pairs_of_texts():
    named = pd.DataFrame({"hypothesis": ["b"], "premise": ["a"]})
    for values in (named, named.iloc[0], [["a", "b"]], [namedtuple("Pair", "q r")("a", "b")]):
        assert text_rows(values, True) == [("a", "b")]
    with pytest.raises(RowError, match=r"takes no pairs.*Pass"):
        text_rows(named, False)


def test_numbers_without_names(models):
    forms = [ROWS.tolist(), pd.DataFrame(ROWS), iter(ROWS), pd.Series(list(ROWS)), ROWS.astype(str)]
    for values in (*forms, scipy.sparse.csr_array(ROWS), {"x": ROWS, "y": [0, 1, 0]}):
        assert_scores_as(models["numbers"], values, ROWS)
    for values in (pd.Series(ROWS[0]), tuple(ROWS[0]), {"x": list(ROWS[0])}):
        assert_scores_as(models["numbers"], values, ROWS[:1])
    column = pd.Series([1.0, 2], index=["p", "q"], name="t")
    assert number_rows(column, NumberReader((1,), ("t",))).tolist() == [[1], [2]]
    assert number_rows(SHUFFLED.iloc[0], NumberReader((1,), ("a",))).tolist() == [[1.5]]


def test_names_that_the_bundle_cannot_match():
    rows = [{"p": 1, "q": 2, "label": 0}, {"label": 1, "q": 4, "p": 3}]
    with pytest.warns(EdgeuqWarning, match="'p', 'q' are read in that order"):
        assert number_rows(rows, NumberReader((2,), ())).tolist() == [[1, 2], [3, 4]]
    window = pd.DataFrame(ROWS, columns=list("wxyz"))
    with pytest.warns(EdgeuqWarning, match="'w', 'x', 'y', 'z' are read in that order"):
        assert number_rows(window, NumberReader((3, 4), ())).tolist() == [ROWS.ravel().tolist()]


@pytest.mark.parametrize("kind", BUNDLES)
@pytest.mark.parametrize(
    "values",
    [
        None,
        b"1234",
        bytearray(4),
        io.StringIO("1,2,3,4"),
        np.float32(1),
        object(),
        [None],
        [b"1234"],
        {},
    ],
    ids=lambda values: type(values).__name__,
)
def test_what_is_no_row_is_refused_with_what_is_taken(models, kind, values):
    with pytest.raises(
        RowError, match=r"(Pass|Decode it to) .*(string|array|path|column)|shape|uint8"
    ):
        models[kind].score(values)


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        ("text", REVIEWS.assign(body="x"), "'Review Text', 'body'. Pass only one of them"),
        ("text", {"p": "a", "q": "b"}, "the columns are 'p', 'q'. Pass that column alone"),
        ("text", {"text": TEXTS, "id": [1]}, "differ in length"),
        ("text", pd.Series(["a", np.nan]), "Row 2: this model takes text, and it is missing"),
        ("numbers", SHUFFLED.drop(columns="b").iloc[0], "no column for the model's features 'b'"),
        ("numbers", SHUFFLED[list("abcda")], "Several columns are named 'a'"),
        ("numbers", SHUFFLED.assign(b=["1", "n/a", "2"]), "Row 2: in column 'b', 'n/a' is not"),
        ("numbers", SHUFFLED.assign(b=pd.Timestamp(0)), "Row 1: in column 'b'"),
        ("numbers", ROWS + 1j, "Row 1: this model takes rows of 4 numbers"),
        ("numbers", np.ma.masked_equal(ROWS, -6), "Row 2: the value in column 'b'"),
        ("numbers", "1,2,3,4", "takes numbers, not str"),
        ("numbers", {1, 2, 3, 4}, "takes numbers, not set"),
        ("image", FRAMES[0].transpose(2, 0, 1), r"\[3, 16, 16\] could be one picture.*transpose"),
        ("image", FRAMES.transpose(0, 3, 1, 2), r"Row 1: .* uint8 \[3, 16, 16\]"),
        ("image", FRAMES[0] / 255, "must be uint8"),
        ("image", (True, FRAMES[0]), "Row 1: this bool is not an image"),
    ],
)
def test_what_cannot_be_read_names_its_cause(models, kind, values, message):
    with pytest.raises(RowError, match=message):
        models[kind].score(values)


def test_images(models):
    pictures = [PIL.Image.fromarray(frame) for frame in FRAMES]
    for values in (FRAMES, iter(FRAMES), {"image": FRAMES}, pd.Series(list(FRAMES))):
        assert_scores_as(models["image"], values, pictures)
    for values in (FRAMES[0], pictures[0], {"image": FRAMES[0]}, {"img": pictures[0], "id": 1}):
        assert_scores_as(models["image"], values, pictures[:1])
    assert len(image_rows(FRAMES[..., 0], channels=1)) == 3  # grey ones, for a grey model


def test_only_arrays_are_turned_from_bgr_and_only_once(models):
    modality, picture = manifest("image").modality, PIL.Image.fromarray(FRAMES[1])
    clear = np.dstack([FRAMES[2], FRAMES[1, ..., 0]])
    same = [picture, RELEASED / "image.png", FRAMES[0, ..., 0]]
    rgb = [FRAMES[0], clear, *same]
    once = read_values([FRAMES[0, ..., ::-1], clear[..., [2, 1, 0, 3]], *same], modality, BGR)
    for rows in (once, read_values(once, modality, BGR), pickle.loads(pickle.dumps(once))):
        assert_scores_as(models["image"], rows, rgb)
        assert row_hashes(rows).tolist() == row_hashes(rgb).tolist()
    with pytest.raises(OptionError, match="rgb or bgr, not 'BGR'"):
        ReadOptions(frames="BGR")


@pytest.mark.parametrize(
    ("kind", "values", "good"),
    [
        ("text", [None, TEXTS[0], b"x", TEXTS[1]], TEXTS[:2]),
        ("text", [None, {"text": TEXTS[0]}, {"id": 1}, {"text": TEXTS[1]}], TEXTS[:2]),
        ("numbers", [[1, 2], ROWS[0], [1, 2, "x", 4], ROWS[1]], ROWS[:2]),
        ("numbers", np.insert(ROWS[:2], [0, 1], np.nan, axis=0), ROWS[:2]),
        ("numbers", SHUFFLED.reindex([8, 0, 9, 1]).convert_dtypes(), ROWS[:2]),
        ("image", [None, FRAMES[0], FRAMES[1] / 2, FRAMES[1]], FRAMES[:2]),
    ],
)
def test_bad_rows_are_set_aside_with_their_labels(kind, values, good):
    with pytest.warns(EdgeuqWarning, match="Skipped 2 of the rows"):
        rows = read_given((values, list("pqrs")), manifest(kind), SKIP)
    assert (rows.numbers.tolist(), rows.labels, list(rows.errors)) == ([2, 4], ["q", "s"], [1, 3])
    assert rows.errors[3].startswith("Row 3: ")
    np.testing.assert_array_equal(rows.inputs, good)
    assert not len(read_rows(values[:1], manifest(kind).modality, SKIP))


@pytest.mark.parametrize(
    ("kind", "values", "options"),
    [
        ("text", TEXTS, {"coverage": 0.9, "max_error": 0.3}),
        ("text", TEXTS, {"method": "mc", "raw": True}),
        ("numbers", ROWS.tolist(), {"method": "gaussian", "coverage": 0.9}),
    ],
)
def test_records_are_what_score_writes(models, tmp_path, kind, values, options):
    (data := tmp_path / "rows.json").write_text(json.dumps(values))
    score(data, RELEASED / f"{kind}.edgeuq", output=tmp_path / "out.jsonl", **options)
    written = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    records = models[kind].score(values, **options).records()
    assert [list(record.items()) for record in records] == [list(row.items()) for row in written]
    assert json.loads(json.dumps(records, allow_nan=False)) == written


def test_a_skipped_row_has_a_record_in_its_place(models):
    whole = models["text"].score(TEXTS[:2])
    parts = whole._summary, whole._added, whole._shape
    scores = edgeuq.Scores(*parts, errors={1: "Why."}, positions=np.array([0, 2]))
    assert [record["row"] for record in scores.records()] == [1, 2, 3]
    assert scores.records()[1] == {"row": 2, "error": "Why."}
    assert scores.records()[2]["prediction"] == whole.prediction[1]
    assert (whole.errors, whole.positions.tolist()) == ({}, [0, 1])


MARKS = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0]])


@pytest.mark.parametrize(
    "labels",
    [
        [["p", "r"], [], ["q"]],
        [{2, 0}, (), np.array([1])],
        pd.Series(["p;r", np.nan, "q"]),
        MARKS,
        MARKS.astype(bool),
        MARKS.astype(float).tolist(),
        scipy.sparse.csr_array(MARKS),
        pd.DataFrame(MARKS, columns=list("pqr"))[list("rpq")],
        pd.DataFrame(MARKS, columns=list("pqr")).to_dict("records"),
    ],
    ids=range(9),
)
def test_several_labels_in_memory(labels):
    written = several_labels_each(labels, 3, tuple("pqr"))
    assert read_label_lists(written, np.arange(3), tuple("pqr"))[0].tolist() == MARKS.tolist()


def test_marks_for_other_labels_are_not_read_as_indices():
    with pytest.raises(RowError, match="3 columns of 0 and 1, and the model has 4 labels"):
        several_labels_each(MARKS, 3, tuple("pqrs"))
