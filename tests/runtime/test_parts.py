import dataclasses
import io

import numpy as np
import pytest

import edgeuq
from edgeuq import EdgeuqError
from edgeuq.bundle import content_name, open_bundle
from edgeuq.bundle.parts import read_arrays, store_parts
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_novelty
from edgeuq.runtime.fitted_parts import parts_of
from edgeuq.tables.rows import row_hashes
from tests.blob_files import write_blobs
from tests.blobs import blobs

ROWS, _ = blobs(3, seed=1)
FITS = {
    "calibration": lambda data, bundle: calibrate(data, bundle, method="softmax"),
    "novelty": fit_novelty,
}


@pytest.mark.parametrize("kind", FITS)
def test_a_changed_byte_is_reported_and_fitting_again_repairs_it(mlp_bundle, copy_of, kind):
    bundle = copy_of(mlp_bundle)
    data = write_blobs(bundle.with_name("data.csv"), 100)
    FITS[kind](data, bundle)
    (path,) = bundle.glob(f"{kind}-*.npz")
    content = bytearray(path.read_bytes())
    content[500] ^= 1
    path.write_bytes(content)
    with pytest.raises(EdgeuqError, match=f"{path.name}: .*checksum.* fit its {kind} again"):
        edgeuq.load(bundle).score(ROWS)
    FITS[kind](data, bundle)
    assert len(edgeuq.load(bundle).score(ROWS)) == 3


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("calibration", "calibrator", [[0.0], [-1.0]]),
        ("calibration", "calibrator", 2.0),
        ("calibration", "nonconformity", [np.nan] * 50),
        ("calibration", "truth", [0, 1]),
        ("calibration", "sets", "raps"),
        ("calibration", "mistakes", np.array([{}], object)),  # stored as a pickle
        ("novelty", "views/last/whitening", np.eye(2)),
        ("novelty", "ranks", [[2, 1], [0, 1]]),
        ("calibration", "novelty_share", 1.5),
        ("calibration", "biased", True),
        ("novelty", "ranges/slopes", np.zeros((2, 4))),
        ("novelty", "ranges/offset", [1, 2]),
        ("novelty", "unknown", 1),
    ],
)
def test_arrays_that_make_no_sense_are_reported(mlp_bundle, copy_of, kind, name, value):
    folder = copy_of(mlp_bundle)
    FITS[kind](write_blobs(folder.with_name("data.csv"), 100), folder)
    bundle, stream = open_bundle(folder), io.BytesIO()
    (part,) = parts_of(bundle, kind)
    np.savez(stream, **read_arrays(bundle, part) | {name: value})
    changed = dataclasses.replace(part, file=content_name(kind, stream.getvalue(), ".npz"))
    store_parts(bundle, [(changed, stream.getvalue())], None, False, None)
    with pytest.raises(EdgeuqError, match=f"Cannot use .*{changed.file}"):
        edgeuq.load(folder).score(ROWS)


def test_a_row_has_one_hash_whatever_holds_it(tmp_path):
    assert np.array_equal(row_hashes(ROWS), row_hashes(ROWS.astype(np.float64)))
    assert len({*row_hashes([("a b", "c"), ("a", "b c")]), *row_hashes(["a b c"])}) == 3
    images = [tmp_path / name for name in ("a.png", "copy.png", "b.png")]
    for path, content in zip(images, (b"a", b"a", b"b"), strict=True):
        path.write_bytes(content)
    first, copy, other = row_hashes(images)
    assert first == copy != other
