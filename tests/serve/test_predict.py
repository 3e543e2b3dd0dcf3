"""`/predict` gives what `score` gives, for every task and modality, and refuses the rest."""

import socket

import numpy as np
import pytest
import soundfile
from PIL import Image

import edgeuq
from edgeuq import ReadOptions
from tests.deployed import TEXT_LIMITS
from tests.serve.client import nearly
from tests.stored_bundles import RELEASED, TEXT

IMAGES, PICTURE = RELEASED / "image-int8.edgeuq", RELEASED / "image.png"
ROW = [0.5, 1.0, -1.0, 0.0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("classes", {"coverage": 0.9, "max_error": 0.2, "max_novelty": 0.9, "top_classes": 2}),
        ("faults", {"method": "mc", "coverage": 0.9, "max_miss": {"hot": 0.1}}),
        ("numbers", {"method": "quantile", "coverage": 0.8}),
        ("text", {"method": "mc", "early_exit": True, **TEXT_LIMITS}),
    ],
    ids=str,
)
def test_results_are_those_of_score(serving, deployed, name, options):
    model = deployed(name)
    expected, rows = model.results(40, 5, **options), model.draw(40, 5)[0]
    found = serving(model.bundle, **options).results(np.array(rows).tolist())
    labelled = [{"label": e["label"]} | each for each, e in zip(found, expected, strict=True)]
    assert labelled == expected and list(labelled[0]) == list(expected[0])


def test_texts_come_as_strings_pairs_or_records(serving):
    client, model = serving(TEXT), edgeuq.load(TEXT)
    expected = model.score([("a fine film", "dull"), "très bien \u2028"]).records()
    assert client.results([["a fine film", "dull"], "très bien \u2028"]) == expected
    record = {"id": 7, "text": "a fine film", "text_pair": "dull"}
    assert client.results([record]) == nearly(expected[:1])
    _, answer = client.predict(["good", "long " * 200])
    assert answer["warnings"] == ["1 of 2 texts were cut to the model's limit of 64 tokens."]


def test_records_go_by_name_and_may_keep_a_column(serving, deployed):
    client = serving(deployed().bundle, reading=ReadOptions(keep=("id",), on_error="skip"))
    (expected,) = edgeuq.load(deployed().bundle).score([ROW]).records()
    record = dict(reversed(list(zip("pqrs", ROW, strict=True))))
    bad, good = client.results([record | {"q": "x", "id": 1}, record | {"id": 2}])
    assert bad["id"] == 1 and bad["error"].startswith("Row 1: in column 'q'")
    assert good == expected | {"row": 2, "id": 2}
    assert client.results([ROW]) == client.results(ROW) == [expected | {"id": None}]
    assert [set(each) for each in client.results([[1], [["x"]]])] == [{"row", "id", "error"}] * 2


def test_a_picture_comes_as_bytes_or_pixels(serving):
    client, expected = serving(IMAGES), edgeuq.load(IMAGES).score(PICTURE).records()
    for kind in ("image/png", "application/x-www-form-urlencoded"):
        found = client.ask("/predict", PICTURE.read_bytes(), content_type=kind)
        assert found == (200, {"results": expected})
    pixels = np.asarray(Image.open(PICTURE)).tolist()
    assert client.results([pixels] * 40) == nearly(
        [expected[0] | {"row": n + 1} for n in range(40)]
    )
    for body, message in [
        (PICTURE.read_bytes()[:200], "Row 1: Cannot read"),
        (b"plain words", "Row 1: the file is not an image"),
        (b"", "Row 1: the file is not an image"),
        ({"inputs": pixels}, "Row 1: this is one line of a picture"),
        ({"inputs": [pixels, (np.array(pixels) / 255).tolist()]}, "Row 2: this is not a picture"),
        ({"inputs": [(np.array(pixels) + 200).tolist()]}, "Row 1: this is not a picture"),
    ]:
        status, answer = client.ask("/predict", body)
        assert status == 400 and message in answer["error"]


@pytest.fixture
def meter(export_once, tmp_path):
    def arguments():
        from tests.audio.sounds import level_meter

        settings = {"sample_rate": 8000, "seconds": 1, "pad": False}
        return {"source": level_meter(tmp_path / "meter.onnx"), "preprocess": settings}

    return export_once("meter", arguments)


def test_a_clip_comes_as_bytes_or_samples(serving, meter, tmp_path):
    client, samples = serving(meter), np.sin(np.arange(4000, dtype=np.float32) / 5) / 2
    soundfile.write(file := tmp_path / "clip.wav", samples, 16000, "FLOAT")
    expected = edgeuq.load(meter).score(file).records()
    assert client.ask("/predict", file.read_bytes()) == (200, {"results": expected})
    assert client.results([samples.tolist()], sample_rate=16000) == expected
    assert client.results([{"array": samples.tolist(), "sampling_rate": 16000}]) == expected
    for body, message in [
        ({"inputs": [samples.tolist()]}, 'Add "sample_rate"'),
        ({"inputs": [samples.tolist()], "sample_rate": "fast"}, "whole number of Hz"),
        ({"inputs": [str(file)]}, "Row 1: this is not a clip, and no path"),
        ({"inputs": [{"audio": str(file)}], "sample_rate": 8000}, "Row 1: this is not a clip"),
        (file.read_bytes()[:2000], "Row 1: the file ends before its header says"),
        (str(file).encode(), "Row 1: Cannot read the file as audio"),
    ]:
        status, answer = client.ask("/predict", body)
        assert status == 400 and message in answer["error"]


def test_no_request_makes_it_read_a_path_or_fetch_a_url(serving):
    client = serving(IMAGES)
    with socket.create_server(("127.0.0.1", 0)) as own:
        for name in (str(PICTURE), PICTURE.as_uri(), f"http://127.0.0.1:{own.getsockname()[1]}/"):
            tensor = {"name": "values", "datatype": "BYTES", "shape": [1], "data": [name]}
            answers = [client.predict([row]) for row in (name, [name], {"image": name})]
            answers.append(client.ask("/v2/models/image-int8/infer", {"inputs": [tensor]}))
            assert all(s == 400 and "no path or URL is read" in a["error"] for s, a in answers)
            assert client.ask("/predict", name.encode())[0] == 400
        own.setblocking(False)
        with pytest.raises(BlockingIOError):
            own.accept()


def test_bad_requests_are_told_why(serving, deployed):
    client = serving(deployed().bundle)
    for row in (ROW[:3], [1, 2, None, 4], [1e39] * 4, "words", None, [[1], 2], {"p": 1}, [10**400]):
        status, answer = client.predict([ROW, row, ROW])
        assert (status, answer["row"], answer["error"][:6]) == (400, 2, "Row 2:"), row
    for path, body, status, message in [
        ("/predict", b"{", 400, "not JSON"),
        ("/predict", b"[" * 100_000, 400, "not JSON"),
        ("/predict", PICTURE.read_bytes(), 400, "not JSON"),
        ("/predict", {"instances": [ROW]}, 400, 'no list named "inputs"'),
        ("/predict", {"inputs": []}, 400, "no rows"),
        ("/predict", {"inputs": [ROW], "method": "mc"}, 400, "cannot set 'method'"),
        ("/predict", {"inputs": [{"x": 1}]}, 400, "takes rows of 4 numbers"),
        ("/predict", None, 405, "Use POST /predict"),
        ("/score", {}, 404, "Use POST /predict"),
    ]:
        found, answer = client.ask(path, body)
        assert found == status and message in answer["error"], answer
    assert client.ask("/predict", b"x", content_type="multipart/form-data")[0] == 415
    assert client.ask("/predict", b"x", content_encoding="gzip")[0] == 415
    upgrade = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c"}  # as Java's client sends
    assert client.ask("/predict", {"inputs": [ROW]}, **upgrade)[0] == 200


@pytest.mark.parametrize("bundle", [TEXT, RELEASED / "numbers.edgeuq", IMAGES, None])
def test_no_json_is_a_server_error(serving, meter, bundle):
    client, rng = serving(bundle or meter), np.random.default_rng(0)
    atoms = [0, 1.5, 255, -1, True, None, "", "a", "\ud800", 1e308, float("nan"), 10**30]
    keys = ["a", "b", "c", "d", "text", "array", "sampling_rate", "image", ""]

    def value(depth):
        size, kind = rng.choice([0, 1, 2, 4, 5]), rng.integers(4 if depth else 1)
        if kind == 3:
            return {str(key): value(depth - 1) for key in rng.choice(keys, size)}
        if kind == 2:
            return [value(depth - 1)] * size
        return [value(depth - 1) for _ in range(size)] if kind else atoms[rng.integers(len(atoms))]

    for _ in range(150):
        inputs = [value(rng.integers(4)) for _ in range(rng.integers(1, 5))]
        status, answer = client.predict(inputs, **{"sample_rate": 8000} if bundle is None else {})
        assert status in (200, 400), (inputs, answer)
