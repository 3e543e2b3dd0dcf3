"""Writes what users keep beside a bundle: encoded rows, and a monitor's logs and states.

Run it once a release, with that release installed, on the bundles of its own format:

python tests/released/make_companions.py format-N RELEASE
"""

import contextlib
import json
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np

import edgeuq
from edgeuq.monitor import Monitor

HERE = Path(__file__).resolve().parent
TEXTS = ["a fine film", "", "the plot was dull and long but it ends well", "not good " * 40, "bad"]
NUMBERS = np.random.RandomState(0).standard_normal((40, 4)).round(2).tolist()
ENCODED = {
    "text": (TEXTS, {"method": "mc", "coverage": 0.9, "max_error": 0.2}),
    "detector": (NUMBERS[:4], {"max_novelty": 0.99}),
    "image-fp16": (["image.png"], {"method": "mc"}),
    "audio": (["clip.wav"], {"method": "mc"}),
}
# Between them, these have every kind of event that a monitor counts.
PER_CLASS = {"method": "mc", "k": 5, "seed": 1, "dropout_rate": 0.3, "coverage": 0.8}
WATCHED = {
    "errors": ("text", TEXTS * 2, {"coverage": 0.9, "max_error": 0.2}),
    "per-class": ("text", TEXTS * 2, PER_CLASS),
    "raw": ("detector", NUMBERS[:10], {"raw": True, "measure": "entropy"}),
    "lists": ("faults", NUMBERS[:10], {"coverage": 0.9}),
    "values": ("numbers", NUMBERS[:10], {"method": "ensemble", "coverage": 0.9}),
}


def encoded_rows(folder):
    for name, (rows, options) in ENCODED.items():
        model = edgeuq.load(bundle := f"{name}.edgeuq", device="cpu")
        encoded = model.encode(rows)[::-1]
        (folder / (file := f"encoded-{name}.pickle")).write_bytes(pickle.dumps(encoded))
        fields = {n: each.tolist() for n, each in model.score(encoded, **options).fields().items()}
        kept = {"probabilities": fields["probabilities"]} if "image" in name else fields
        yield {"file": file, "bundle": bundle, "rows": rows[::-1], "score": options, "fields": kept}


def states(folder):
    for name, (stem, rows, options) in WATCHED.items():
        bundle, file = f"{stem}.edgeuq", f"state-{name}.json"
        results = edgeuq.load(bundle, device="cpu").score(rows, **options).records()
        (folder / f"log-{name}.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in results))
        monitor = Monitor(bundle, state=folder / file, **options)
        monitor.update(results)
        monitor.save()
        yield {"file": file, "bundle": bundle, "score": options, "log": f"log-{name}.jsonl"}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    bundles, release = sys.argv[1:]
    (target := HERE / f"companions-{release}").mkdir()
    (target / ".gitattributes").write_text("* -text\n")
    with contextlib.chdir(HERE / bundles):
        cases = [case | {"in": bundles} for make in (encoded_rows, states) for case in make(target)]
    (target / "expected.jsonl").write_text("".join(f"{json.dumps(case)}\n" for case in cases))
