"""Writes the files that later releases must keep opening. Run it once for each format version.

python -m tests.released.make_files tests/released/format-2
"""

import contextlib
import json
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import edgeuq
from edgeuq.bench import bench
from edgeuq.calibration import calibrate
from edgeuq.export import export
from edgeuq.fit import fit_exits, fit_head, fit_novelty
from tests.blobs import blobs, leaning_texts, sentences
from tests.models import mlp, save_trained_bert


def text_cases():
    with tempfile.TemporaryDirectory() as folder:
        save_trained_bert(Path(folder, "bert"), hidden_size=16, intermediate_size=32)
        bundle = export(Path(folder, "bert"), "text.edgeuq").path
    train, holdout, (texts, classes) = (leaning_texts(300, seed) for seed in (1, 2, 3))
    # The least certain fifth of the rows get a wrong label, so that such rows are deferred.
    doubt = edgeuq.load(bundle).score(texts).uncertainty
    new = texts, (classes + (doubt > np.quantile(doubt, 0.8))) % 3
    odd = sentences([2, 30] * 30, seed=4)
    for method in ("ensemble", "laplace", "bbb"):
        fit_head(method, train, bundle, **{"members": 2} if method == "ensemble" else {})
    fit_head("prior", train, bundle, ood=odd)
    fit_novelty(train, bundle)
    fit_exits(train, bundle, holdout=holdout, agreement=0.95)
    calibrate(new, bundle)
    calibrate(new, bundle, method="mc", k=5, seed=1, dropout_rate=0.3, sets="aps", per_class=True)
    calibrate(new, bundle, early_exit=True)
    test = leaning_texts(100, 5)
    bench(test, bundle, ood=sentences([3] * 30), method="mc", output="text-results.json")

    candidates = leaning_texts(100, 6)[0]
    surest_first = edgeuq.load(bundle).score(candidates).uncertainty.argsort()
    rows = [candidates[at] for at in surest_first[[0, 40, 70, 90, 97, 99]]]
    rows.append(candidates[edgeuq.load(bundle, early_exit=True).score(candidates).exit.argmax()])
    rows += ["unheard of", "", ["a fine film", "dull"]]
    decisions = {"coverage": 0.9, "max_error": 0.2}
    for method in edgeuq.load(bundle).methods:
        yield "text.edgeuq", rows, {}, {"method": method, **decisions}
    for method in ("softmax", "mc"):
        yield "text.edgeuq", rows, {"early_exit": True}, {"method": method, **decisions}
    other = {"method": "mc", "k": 5, "seed": 1, "dropout_rate": 0.3}
    yield "text.edgeuq", rows, {}, other | {"coverage": 0.8, "keep_top": True}
    yield "text.edgeuq", rows, {}, {"method": "mc", "k": 3, "raw": True, "measure": "hybrid"}


def number_cases():
    def table(seed):
        rows = blobs(200, seed)[0]
        return rows, 50 + 4 * rows[:, 0] + np.random.default_rng(seed + 9).normal(size=200)

    scaling = {"features": list("abcd"), "mean": 0.5, "std": 2, "target_mean": 50, "target_std": 4}
    members = [mlp(outputs=1, width=width).eval() for width in (8, 6)]
    bundle = export(members, "numbers.edgeuq", output_kind="value", preprocess=scaling).path
    for method in ("laplace", "bbb", "gaussian", "quantile"):
        fit_head(method, table(1), bundle)
    fit_novelty(table(1), bundle)
    calibrate(table(2), bundle)
    bench(table(3), bundle, method="quantile", output="numbers-results.json")
    for method in edgeuq.load(bundle).methods:
        yield "numbers.edgeuq", table(4)[0][:4].tolist(), {}, {"method": method, "coverage": 0.9}


def image_cases():
    pixels = np.random.default_rng(0).integers(256, size=(12, 15, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("image.png")
    for precision in ("int8", "fp16"):
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(36, 32), nn.ReLU()]
        model = nn.Sequential(*layers, nn.Dropout(0.3), nn.Linear(32, 2)).eval()
        settings = {"resize": 10, "size": 8, "mean": [0.4, 0.5, 0.6], "std": 0.1}
        export(model, name := f"image-{precision}.edgeuq", preprocess=settings, precision=precision)
        yield name, ["image.png"], {}, {"method": "mc"}


def expected(bundle, rows, loading, scoring):
    scores = edgeuq.load(bundle, device="cpu", **loading).score(rows, **scoring)
    fields = json.dumps({name: values.tolist() for name, values in scores.fields().items()})
    rounded = json.loads(fields, parse_float=lambda text: float(f"{float(text):.7g}"))
    return {"bundle": bundle, "load": loading, "score": scoring, "rows": rows, "fields": rounded}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    (target := Path(sys.argv[1])).mkdir()
    with contextlib.chdir(target):
        cases = [*text_cases(), *number_cases(), *image_cases()]
        lines = (json.dumps(expected(*case)) for case in cases)
        Path("expected.jsonl").write_text("\n".join(lines) + "\n")
