"""Triton's own client, with its default settings, and the protocol's plain JSON."""

from contextlib import closing

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import edgeuq
from tests.stored_bundles import RELEASED, TEXT


def infer(client, model, name, array, binary=True, **more):
    tensor = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    tensor.set_data_from_numpy(array, binary_data=binary)
    with closing(triton.InferenceServerClient(client.address)) as connection:
        return connection.infer(model, [tensor], **more)


def assert_same(result, fields):
    assert [each["name"] for each in result.get_response()["outputs"]] == list(fields)
    for name, expected in fields.items():
        found = result.as_numpy(name)
        if expected.dtype.kind in "UO":
            found = [each.decode() if isinstance(each, bytes) else each for each in found]
            expected = [each or "" for each in expected]
        np.testing.assert_array_equal(found, expected, name)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("classes", {"coverage": 0.9, "max_error": 0.15}),
        ("faults", {"coverage": 0.9}),
        ("numbers", {"coverage": 0.9}),
    ],
)
def test_numbers_give_every_field_as_its_metadata_says(serving, deployed, name, options):
    model = deployed(name)
    client, rows = serving(model.bundle, **options), model.draw(30, 5)[0]
    fields = edgeuq.load(model.bundle).score(rows, **options).fields()
    assert_same(result := infer(client, name, "values", rows), fields)
    as_json = [triton.InferRequestedOutput(each, binary_data=False) for each in fields]
    assert_same(infer(client, name, "values", rows, False, outputs=as_json), fields)
    with closing(triton.InferenceServerClient(client.address)) as connection:
        assert connection.is_server_live() and connection.is_server_ready()
        assert connection.is_model_ready(name, "1") and not connection.is_model_ready("other")
        assert connection.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        metadata = connection.get_model_metadata(name)
    assert metadata["inputs"] == [{"name": "values", "datatype": "FP32", "shape": [-1, 4]}]
    for stated in metadata["outputs"]:
        given = result.get_output(stated["name"])
        assert (given["datatype"], given["shape"][1:]) == (stated["datatype"], stated["shape"][1:])


def test_texts_go_as_a_vector_a_column_or_pairs(serving):
    client, model = serving(TEXT), edgeuq.load(TEXT)
    texts = np.array(["a fine film", "très dull"], object)
    for array in (texts, texts[:, None], np.array([each.encode() for each in texts])):
        assert_same(infer(client, "text", "text", array), model.score(texts).fields())
    assert_same(infer(client, "text", "text", texts[None]), model.score([tuple(texts)]).fields())
    wanted = [triton.InferRequestedOutput("entropy"), triton.InferRequestedOutput("prediction", 0)]
    result = infer(client, "text", "text", texts, False, outputs=wanted, request_id="r7")
    assert_same(result, {n: getattr(model.score(texts), n) for n in ("entropy", "prediction")})
    assert result.get_response()["id"] == "r7"
    with pytest.raises(InferenceServerException, match=r"400.*Row 2: the text is not UTF-8"):
        infer(client, "text", "text", np.array([b"fine", b"\xff"], object))


def test_pictures_go_as_pixels_or_as_their_files(serving):
    bundle, picture = RELEASED / "image-fp16.edgeuq", RELEASED / "image.png"
    client, fields = serving(bundle), edgeuq.load(bundle).score(picture).fields()
    pixels = np.asarray(Image.open(picture))
    for array in (pixels[None], np.array([picture.read_bytes()], object)):
        assert_same(infer(client, "image-fp16", "values", array), fields)
    for array in (pixels, pixels[None].astype(np.float32)):
        with pytest.raises(InferenceServerException, match=r"400.*takes UINT8 of shape"):
            infer(client, "image-fp16", "values", array)


def test_a_malformed_request_is_told_why(serving, deployed):
    client, path = serving(deployed().bundle), "/v2/models/classes/infer"
    tensor = {"name": "values", "datatype": "FP32", "shape": [1, 4], "data": [[1, 2, 3, 4.5]]}
    assert client.ask(path, {"inputs": [tensor]})[1]["outputs"][0]["data"] == ["c"]
    for change, more, message in [
        ({"name": "x"}, {}, "named 'values'"),
        ({"shape": [2, 4]}, {}, "do not fill"),
        ({"shape": [1, 10**30], "data": []}, {}, "do not fill"),
        ({"shape": [4]}, {}, "takes FP32 of shape [-1, 4]"),
        ({"shape": [1, 2, 2]}, {}, "takes FP32 of shape [-1, 4]"),
        ({"datatype": "BYTES", "data": list("1234")}, {}, "and not BYTES"),
        ({"shape": [-1, 4]}, {}, "not a list of sizes"),
        ({"shape": [2, 2]}, {}, "Row 1"),
        ({"datatype": "INT32"}, {}, "not all of datatype INT32"),
        ({"datatype": "UINT8", "data": [1, 2, 3, 256]}, {}, "not all of datatype UINT8"),
        ({"datatype": ["FP32"]}, {}, "is none of"),
        ({"data": [1, 2, 3, "4"]}, {}, "not all of datatype FP32"),
        ({"data": [1, 2, 3, 1e39]}, {}, "Row 1"),
        ({"parameters": {"binary_data_size": 16}}, {}, "0 bytes follow the JSON"),
        ({"parameters": {"shared_memory_region": "a"}}, {}, "does not have the extension"),
        ({}, {"outputs": [{"name": "logits"}]}, "no output 'logits'"),
        ({}, {"outputs": "prediction"}, "no output"),
        ({}, {"inputs": [tensor, tensor]}, "takes one input"),
    ]:
        status, answer = client.ask(path, {"inputs": [tensor | change], **more})
        assert status == 400 and message in answer["error"], answer
    assert client.ask(path, {"inputs": [tensor]}, inference_header_content_length="999")[0] == 400
    assert client.ask(path, {"inputs": [tensor | {"shape": [2000, 4]}]})[0] == 413
    assert client.ask("/v2/models/other/infer", {"inputs": [tensor]})[0] == 404
    assert client.ask("/v2/models/classes/versions/2")[0] == 404
