"""`score(..., on_error="skip")` and `load(..., frames="bgr")`."""

import pickle

import numpy as np
import pytest
from PIL import Image

import edgeuq
from edgeuq import OptionError, RowError
from edgeuq.runtime import stream
from tests.blobs import blobs
from tests.stored_bundles import NUMBERS, RELEASED, TEXT

pytestmark = pytest.mark.filterwarnings("ignore:.*in that order")

IMAGES = RELEASED / "image-fp16.edgeuq"
FRAMES = np.random.default_rng(0).integers(0, 256, (3, 12, 10, 3), np.uint8) // np.uint8([1, 2, 9])


def assert_same(found, expected):
    assert found.fields().keys() == expected.fields().keys()
    np.testing.assert_allclose(found.samples, expected.samples, 1e-3, 1e-3)
    np.testing.assert_allclose(found.uncertainty, expected.uncertainty, 1e-3, 1e-3)


@pytest.mark.parametrize("early_exit", [False, True])
def test_bad_texts_are_reported_in_their_places(early_exit):
    model, texts = edgeuq.load(TEXT, early_exit=early_exit), ["fine", None, "a dull plot", 3]
    scores = model.score(texts, method="mc", coverage=0.9, on_error="skip")
    assert_same(scores, model.score(texts[::2], method="mc", coverage=0.9))
    assert scores.positions.tolist() == [0, 2] and list(scores.errors) == [1, 3]
    assert [("error" in each, each["row"]) for each in scores.records()] == [
        (False, 1),
        (True, 2),
        (False, 3),
        (True, 4),
    ]
    with pytest.raises(RowError, match="Row 2"):
        model.score(texts)


@pytest.mark.parametrize("seed", range(6))
def test_each_row_has_a_result_or_an_error_wherever_it_fails(seed, monkeypatch):
    monkeypatch.setattr(stream, "rows_per_part", lambda plan: 4)
    model, rng = edgeuq.load(NUMBERS), np.random.default_rng(seed)
    rows, bad = blobs(count := int(rng.integers(2, 30)), seed)[0], rng.random(count) < 0.5
    bad[0] = False
    # The first is refused as it is read, and the second by the model's output.
    rows[bad] = rng.choice([np.nan, 3.4e38], (bad.sum(), 1))
    monkeypatch.setattr(model._engine, "prepare", overflowing(model._engine.prepare))
    scores = model.score(rows, method="mc", on_error="skip")
    assert_same(scores, model.score(rows[~bad], method="mc"))
    assert scores.positions.tolist() == np.flatnonzero(~bad).tolist()
    assert [why.split(":")[0] for why in scores.errors.values()] == [
        f"Row {at + 1}" for at in np.flatnonzero(bad)
    ]


def overflowing(prepare):
    """The tiny model's outputs stay finite for any finite row, unless its inputs are larger."""

    def prepared_for(rows):
        prepared = prepare(rows)
        feed = prepared.feed
        prepared.feed = lambda at: {
            name: np.where(values > 1e30, np.float32(np.nan), values)
            for name, values in feed(at).items()
        }
        return prepared

    return prepared_for


def test_a_broken_picture_is_skipped(tmp_path):
    (broken := tmp_path / "broken.png").write_bytes((RELEASED / "image.png").read_bytes()[:60])
    model = edgeuq.load(IMAGES)
    scores = model.score([broken, RELEASED / "image.png", tmp_path / "no.png"], on_error="skip")
    assert_same(scores, model.score([RELEASED / "image.png"]))
    assert "broken.png" in scores.errors[0] and scores.errors[2].startswith("Row 3")


def test_all_rows_bad_gives_empty_fields_and_no_rows_is_still_an_error():
    model = edgeuq.load(TEXT)
    scores = model.score([None, 3], coverage=0.9, on_error="skip")
    assert scores.probabilities.shape == scores.set.shape == (0, 3)
    assert len(scores) == len(scores.positions) == 0 and len(scores.records()) == 2
    with pytest.raises(RowError, match="no rows"):
        model.score([], on_error="skip")
    with pytest.raises(OptionError, match='"stop" or "skip"'):
        model.score(["fine"], on_error="ignore")


def test_encoded_rows_may_be_scored_with_skipping():
    model = edgeuq.load(TEXT)
    encoded = model.encode(["fine", "a dull plot"])
    assert_same(model.score(encoded, on_error="skip"), model.score(encoded))


def test_bgr_frames_score_as_their_pictures_do():
    rgb, bgr = edgeuq.load(IMAGES), edgeuq.load(IMAGES, frames="bgr")
    expected, frames = rgb.score(FRAMES), FRAMES[..., ::-1]
    assert np.abs(rgb.score(frames).samples - expected.samples).max() > 0.01
    assert_same(bgr.score(frames), expected)
    assert_same(bgr.score(list(frames), on_error="skip"), expected)
    assert_same(bgr.score(bgr.encode(frames)), expected)
    assert_same(pickle.loads(pickle.dumps(bgr)).score(frames), expected)
    assert_same(bgr.score(list(map(Image.fromarray, FRAMES))), expected)


@pytest.mark.parametrize(
    ("bundle", "frames", "message"), [(TEXT, "bgr", "Leave out `frames`"), (IMAGES, "BGR", "must")]
)
def test_frames_is_refused_where_it_means_nothing(bundle, frames, message):
    with pytest.raises(OptionError, match=message):
        edgeuq.load(bundle, frames=frames)
