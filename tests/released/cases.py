"""The rows that a release scored, with what it gave. Each folder's `expected.jsonl` holds them."""

import json
from pathlib import Path

import numpy as np
import pytest

import edgeuq
from edgeuq.uncertainty.limits import REASONS

HERE = Path(__file__).parent
CASES = [
    (index.parent, json.loads(line))
    for index in sorted(HERE.glob("*/expected.jsonl"))
    for line in index.read_text().splitlines()
]


def bundle_of(path, case):
    """For a case with a file of its own."""
    beside = path.parent / case["bundle"]
    return beside if beside.exists() else HERE / case.get("in", "format-1") / case["bundle"]


def each_stored(pattern):
    """The cases that have a file of their own, such as a pickle or a pack."""
    files = {folder / case["file"]: case for folder, case in CASES if "file" in case}
    cases = {path: case for path, case in files.items() if path.match(pattern)}
    assert cases, pattern
    ids = [f"{path.parent.name}/{path.stem}" for path in cases]
    return pytest.mark.parametrize(("path", "case"), list(cases.items()), ids=ids)


def assert_stored_fields(found, case):
    # Other processors, and other versions of Pillow, round differently.
    is_rough = case["bundle"].startswith(("image", "text-int8"))
    tolerance = 1e-2 if is_rough else 2e-4
    for name, values in case["fields"].items():
        if found[name].dtype.kind == "f":
            np.testing.assert_allclose(found[name], values, tolerance, tolerance, err_msg=name)
        else:
            assert found[name].tolist() == values, name


def named(outputs, labels):
    """A packed file's outputs, with names in place of their numbers."""
    names = {"prediction": labels, "defer_reason": REASONS}
    return {
        field: np.array(names[field], object)[values] if names.get(field) else values
        for field, values in outputs.items()
    }


def watched_results(bundle, options):
    """A stream whose rows drift from the 400th. A stored monitor has seen the first 600."""
    rows = np.random.RandomState(0).standard_normal((800, 4))  # which no NumPy will change
    rows[::10, :2] += [2, 1.5]
    rows[400:, 2] += 3
    return edgeuq.load(bundle, device="cpu").score(rows, **options).records()
