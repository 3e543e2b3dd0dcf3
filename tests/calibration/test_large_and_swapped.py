"""Calibration's memory, and its warning about labels in the wrong order."""

import subprocess
import sys
import warnings

import numpy as np
import pytest

from edgeuq import EdgeuqWarning
from edgeuq.bench import bench
from edgeuq.bundle import open_bundle
from edgeuq.bundle.parts import read_arrays
from edgeuq.calibration import calibrate
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.fitted_parts import parts_of
from tests.blobs import blobs, leaning_texts
from tests.manual import ROOT


@pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
@pytest.mark.parametrize("early_exit", [False, True])
def test_rows_in_pieces_give_what_they_give_at_once(early_exit, tmp_path, monkeypatch):
    bundle, rows = ROOT / "tests/released/format-1/text.edgeuq", leaning_texts(150, 21)
    options = {"method": ["softmax", "mc"], "k": 4, "early_exit": early_exit}
    whole = calibrate(rows, bundle, output=tmp_path / "whole", **options)
    monkeypatch.setattr("edgeuq.calibration.passes._HELD_VALUES", 0)
    monkeypatch.setattr("edgeuq.calibration.passes._PIECE_VALUES", 40 * 18)
    monkeypatch.setattr("edgeuq.tasks.classification.curves._VALUES_AT_ONCE", 100)
    encoded, run = [], Engine.run_encoder

    def counting(engine, encoder, feed):
        encoded.append(len(feed["input_ids"]))
        return run(engine, encoder, feed)

    monkeypatch.setattr(Engine, "run_encoder", counting)
    pieces = calibrate(rows, bundle, output=tmp_path / "pieces", **options)
    assert sum(encoded) == (0 if early_exit else 150)
    for one, other in zip(whole, pieces, strict=True):
        assert one.calibrator == other.calibrator and one.after == pytest.approx(other.after, 1e-4)
    one, other = (open_bundle(tmp_path / name) for name in ("whole", "pieces"))
    one, other = (read_arrays(each, parts_of(each, "calibration")[-1]) for each in (one, other))
    assert one.keys() == other.keys()
    for name in one.keys() - {"sets", "novelty_file"}:
        np.testing.assert_allclose(one[name] * 1.0, other[name] * 1.0, 1e-3, 1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's record of the peak")
def test_ten_thousand_rows_of_a_thousand_classes_take_under_500_mib(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "bench/calibration_memory.py"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert 50 < float(done.stdout.split()[-2]) < 500


def test_swapped_labels_give_a_warning_and_right_ones_none(mlp_bundle, copy_of, hurried):
    bundle, (rows, classes) = copy_of(mlp_bundle), blobs(200, 5)
    for run in (calibrate, bench):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run((rows + (run is bench), classes), bundle, method="softmax")
        assert not [each for each in caught if "near chance" in str(each.message)]
        with pytest.warns(EdgeuqWarning) as caught:
            run((rows, (classes + 1) % 3), bundle, method="softmax" if run is bench else "mc")
        assert [each for each in caught if "order of the labels may be wrong" in str(each.message)]
