"""Bundles with a damaged manifest or fitted part: scores or a clear error, and nothing else."""

import dataclasses
import io
import json
import shutil

import numpy as np
import pytest

import edgeuq
from edgeuq.bundle import open_bundle, seal
from edgeuq.calibration import calibrate
from edgeuq.cli.description import describe
from edgeuq.fit import fit_exits, fit_head, fit_novelty
from edgeuq.modalities.image.pixels import ImageSettings
from tests.backports import catch_warnings
from tests.blob_files import write_blobs
from tests.blobs import blobs, sentences
from tests.fuzzing import damaged_bytes, damaged_json, fuzz
from tests.hurrying import hurry_exits

ROWS = {
    "numbers": blobs(3)[0],
    "text": sentences([2, 5, 9]),
    "image": [np.arange(30, dtype=np.uint8).reshape(5, 6)] * 3,
}


def write_texts(path, seed):
    texts = sentences(np.random.default_rng(seed).integers(2, 8, 200), seed)
    path.write_text("text,label\n" + "".join(f"{text},{len(text) % 3}\n" for text in texts))
    return path


@pytest.fixture(scope="module")
def bundles(mlp_bundle, text_bundle, tmp_path_factory):
    """By kind of input. Between them they have every kind of fitted part."""
    folder = tmp_path_factory.mktemp("fuzz")
    sources = {"numbers": mlp_bundle, "image": mlp_bundle, "text": text_bundle}
    made = {kind: shutil.copytree(source, folder / kind) for kind, source in sources.items()}
    pixels = ImageSettings(size=(2, 2), resize_shortest=3, channels=1)
    names = ("rows", "real", "agreement", "mean_change", "max_change")
    reduced = {"precision": "int8", "checks": {f"precision_{name}": 1.0 for name in names}}
    manifest = open_bundle(mlp_bundle).manifest
    seal(made["image"], dataclasses.replace(manifest, preprocess=pixels, **reduced))
    with catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        hurry_exits(patch)
        fit_head("laplace", write_blobs(folder / "a.csv", 100, 1), made["numbers"])
        fit_novelty(folder / "a.csv", made["numbers"])
        calibrate(write_blobs(folder / "b.csv", 200, 2), made["numbers"], per_class=True)
        fit_exits(write_texts(folder / "c.csv", 1), made["text"], agreement=0.3)
        fit_novelty(folder / "c.csv", made["text"])
        calibrate(write_texts(folder / "d.csv", 2), made["text"], early_exit=True)
    return made


def use(folder, kind, rng):
    describe(open_bundle(folder))
    model = edgeuq.load(folder, threads=1, early_exit=kind == "text" and rng.random() < 0.5)
    options = rng.choice([{}, {"coverage": 0.8, "max_error": 0.6}]) if kind == "numbers" else {}
    for method in model.methods:
        fields = model.score(ROWS[kind], method=method, **options).fields()
        assert {len(values) for values in fields.values()} == {3}


@pytest.mark.parametrize("kind", ROWS)
def test_a_damaged_manifest(kind, bundles, copy_of):
    path = copy_of(bundles[kind]) / "manifest.json"
    original = json.dumps(json.loads(path.read_text()))

    def attempt(rng):
        if rng.random() < 0.1:
            path.write_bytes(damaged_bytes(original.encode(), rng))
        else:
            path.write_text(damaged_json(original, rng))
        use(path.parent, kind, rng)

    fuzz(150, attempt)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("truth", lambda old: old * 2**40, "a class that the model does not have"),
        ("views/last/mean", lambda old: old.astype(str), "not of numbers"),
    ],
)
def test_a_wrong_array_is_named(bundles, copy_of, name, change, cause):
    bundle = open_bundle(copy_of(bundles["numbers"]))
    for part in bundle.manifest.parts:
        if name in (arrays := dict(np.load(path := bundle.folder / part.file))):
            np.savez(path, **arrays | {name: change(arrays[name])})
    seal(bundle.folder, bundle.manifest)
    with pytest.raises(edgeuq.EdgeuqError, match=cause):
        edgeuq.load(bundle.folder).score(ROWS["numbers"])


def test_a_damaged_part_with_a_matching_checksum(bundles, copy_of):
    bundle = open_bundle(copy_of(bundles["numbers"]))
    contents = {part.file: bundle.read(part.file) for part in bundle.manifest.parts}

    def damaged_arrays(content, rng):
        arrays = dict(np.load(io.BytesIO(content)))
        old = arrays.pop(name := rng.choice(sorted(arrays)))
        others = [old[None], old.ravel()[1:], old.T, old.astype(str), np.zeros_like(old), 0, "x"]
        if old.dtype.kind in "if":
            huge = old * np.int64(2**40) if old.dtype.kind == "i" else old * 2**40
            others += [-old, huge, old.astype(np.int64), old.astype(np.float64)]
        arrays[rng.choice([name] * 5 + [f"{name}/x", name.partition("/")[0]])] = rng.choice(others)
        np.savez(stream := io.BytesIO(), **arrays)
        return stream.getvalue()

    def attempt(rng):
        chosen, damage = rng.choice(list(contents)), rng.choice([damaged_bytes, damaged_arrays])
        for name, content in contents.items():
            (bundle.folder / name).write_bytes(damage(content, rng) if name == chosen else content)
        seal(bundle.folder, bundle.manifest)
        use(bundle.folder, "numbers", rng)

    fuzz(60, attempt)
