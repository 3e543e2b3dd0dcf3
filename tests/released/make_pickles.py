"""Writes a release's pickles and packed files from format 1's bundles. Run it once a release.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/make_pickles.py COMMIT
"""

import contextlib
import json
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np

import edgeuq
from edgeuq.pack import pack

HERE = Path(__file__).resolve().parent
TEXTS = ["a fine film", "", "the plot was dull and long but it ends well", "not good " * 40, "bad"]
NUMBERS = [[1.5, 0, -0.25, 1], [0, 2, 0.5, -1], [-3, 0.75, 4, 0]]
TEXT = {"method": "mc", "coverage": 0.9, "max_error": 0.2}
NUMBER = {"method": "ensemble", "coverage": 0.9}
PREDICTORS = {
    "text": ("text.edgeuq", {"threads": 1, "max_batch_tokens": 512}, TEXTS, TEXT),
    "early-exit": ("text.edgeuq", {"early_exit": True}, TEXTS, TEXT),
    "numbers": ("numbers.edgeuq", {}, NUMBERS, NUMBER),
    "image": ("image-fp16.edgeuq", {}, ["image.png"], {"method": "mc"}),
}


def case(file, bundle, rows, options, scores):
    fields = {name: values.tolist() for name, values in scores.fields().items()}
    stored = {"file": file, "bundle": bundle, "rows": rows, "score": options, "fields": fields}
    return json.dumps(stored) + "\n"


def pickles(folder):
    for name, (bundle, loading, rows, options) in PREDICTORS.items():
        model = edgeuq.load(bundle, device="cpu", **loading)
        model._folder = Path(bundle)  # it is absolute, and the pickle must load in any checkout
        (folder / (file := f"predictor-{name}.pickle")).write_bytes(pickle.dumps(model))
        yield case(file, bundle, rows, options, model.score(rows, **options))
        if name in ("text", "numbers"):
            encoded = model.encode(rows)[np.arange(len(rows))[:0:-1]]  # a selection, reordered
            (folder / (file := f"encoded-{name}.pickle")).write_bytes(pickle.dumps(encoded))
            yield case(file, bundle, rows[:0:-1], options, model.score(encoded, **options))


def packed(folder):
    for name in ("text", "numbers"):
        bundle, _, rows, options = PREDICTORS[name]
        pack(folder / (file := f"{name}.onnx"), bundle, **options)
        scores = edgeuq.load(bundle, device="cpu").score(rows, **options)
        yield case(file, bundle, rows, options, scores)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with contextlib.chdir(HERE / "format-1"):
        for write in (pickles, packed):
            (target := HERE / f"{write.__name__}-{sys.argv[1]}").mkdir()
            (target / ".gitattributes").write_text("* -text\n")
            (target / "expected.jsonl").write_text("".join(write(target)))
