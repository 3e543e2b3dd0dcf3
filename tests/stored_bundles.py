"""The released bundles, which have every kind of part, and what people do to such a folder."""

import json
import shutil
from pathlib import Path

import numpy as np

from edgeuq.bundle import open_bundle, seal

RELEASED = Path(__file__).parent / "released/format-1"
TEXT, NUMBERS = RELEASED / "text.edgeuq", RELEASED / "numbers.edgeuq"


def cases(bundle, early_exit=False):
    """The stored rows and options of each method, with the `fields` that they gave."""
    every = map(json.loads, (RELEASED / "expected.jsonl").read_text().splitlines())
    return [c for c in every if c["bundle"] == bundle.name and bool(c["load"]) == early_exit]


def answer(model, case):
    return model.score(case["rows"], **case["score"]).fields()


def retrained(folder):
    """The text bundle with other weights, in files of the same names and sizes."""
    shutil.copytree(TEXT, folder)
    manifest, weights = open_bundle(folder).manifest, folder / "encoder.onnx.data"
    (np.fromfile(weights, np.float32) * np.float32(0.5)).tofile(weights)
    return seal(folder, manifest).folder


def overwrite(folder, other):
    """As `cp other/* folder`, which writes into the files that are there."""
    shutil.copytree(other, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)


def truncate(folder):
    for path in folder.iterdir():
        path.write_bytes(b"")


def as_links(bundle, root):
    """As a hub's cache keeps it: read-only blobs, and a folder of relative links to them."""
    blobs, folder = root / "blobs", root / "snapshots" / bundle.name
    blobs.mkdir()
    folder.mkdir(parents=True)
    for number, path in enumerate(sorted(bundle.iterdir())):
        Path(shutil.copyfile(path, blobs / str(number))).chmod(0o444)
        (folder / path.name).symlink_to(f"../../blobs/{number}")
    return folder
