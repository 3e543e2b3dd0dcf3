"""Reading a packed file as docs/pack.md says to, with nothing from edgeuq."""

import json

import numpy as np
import onnxruntime
from tokenizers import Tokenizer


def read_settings(model):
    return json.loads(model.with_suffix(".settings.json").read_text())


def run_packed(model, rows):
    settings = read_settings(model)
    is_text = settings["preprocess"]["kind"] == "text"
    feed = text_feed(model.parent, settings, rows) if is_text else number_feed(settings, rows)
    return run_feed(model, feed)


def run_feed(model, feed):
    session = onnxruntime.InferenceSession(model)
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def text_feed(folder, settings, texts):
    preprocess = settings["preprocess"]
    encodings = Tokenizer.from_file(str(folder / preprocess["tokenizer"])).encode_batch(texts)
    lengths = np.array([max(len(each.ids), 1) for each in encodings])
    width = max(lengths.max(), preprocess["min_tokens"])

    def padded(rows, filler):
        return [row + [filler] * (width - len(row)) for row in rows]

    by_role = {
        "ids": padded([each.ids for each in encodings], preprocess["pad_id"]),
        "segment_ids": padded([each.type_ids for each in encodings], 0),
        "attention_mask": np.arange(width) < lengths[:, None],
        "position_ids": [range(width)] * len(texts),
        "lengths": lengths,
    }
    return {i["name"]: np.array(by_role[i["role"]], i["dtype"]) for i in settings["inputs"]}


def number_feed(settings, rows):
    preprocess, feed = settings["preprocess"], {}
    if preprocess.get("categories"):
        rows = np.array(rows, object)
        for each in preprocess["categories"]:
            codes = dict(zip(each["names"], each["codes"], strict=True))
            cells = rows[:, each["column"]]
            cells[:] = [np.nan if c != c else codes.get(str(c), each["unseen"]) for c in cells]
        rows = rows.astype(float)
    if preprocess["mean"]:
        rows = (rows - np.array(preprocess["mean"])) / np.array(preprocess["std"])
    for item in settings["inputs"]:
        own, rows = np.split(rows, [np.prod(item["shape"][1:], dtype=int)], axis=1)
        feed[item["name"]] = own.reshape(-1, *item["shape"][1:]).astype(item["dtype"])
    return feed


def assert_same_fields(found, scores, tolerance=1e-5):
    expected = scores.fields()
    assert list(found) == list(expected)
    for name, values in expected.items():
        if values.dtype.kind == "U":
            np.testing.assert_array_equal(np.array(scores.labels)[found[name]], values)
        elif name == "defer_reason":
            reasons = (None, "novel", "may-miss", "uncertain", "cut", "too-wide")
            assert [reasons[place] for place in found[name]] == values.tolist()
        elif values.dtype.kind in "bi":
            np.testing.assert_array_equal(found[name], values, name, strict=True)
        else:
            assert (found[name].dtype, found[name].shape) == (np.float32, values.shape)
            np.testing.assert_allclose(found[name], values, tolerance, tolerance, err_msg=name)
