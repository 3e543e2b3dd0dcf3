import shutil

import numpy as np
import pytest

from edgeuq.calibration import calibrate
from edgeuq.fit import fit_novelty
from tests.decisions.machines import detector, readings


@pytest.fixture(scope="session")
def detector_bundle(export_once, tmp_path_factory):
    """Finds the 10% of `readings` that are faulty, as if it were trained with class weights."""

    def arguments():
        source = detector(tmp_path_factory.mktemp("detector") / "detector.onnx")
        names = {"features": list("pqrs")}
        return {"source": source, "labels": ["ok", "fault"], "preprocess": names}

    return export_once("detector", arguments)


@pytest.fixture(scope="session")
def deciding_bundle(detector_bundle, tmp_path_factory):
    """The same, with novelty, and with biases from the rows that novelty is ranked among."""
    bundle = shutil.copytree(detector_bundle, tmp_path_factory.mktemp("deciding") / "d.edgeuq")
    rows, truth = readings(4000, 2)
    fit_novelty(readings(1000, 1), bundle, holdout=rows)
    calibrate((rows, truth), bundle, calibrator="bias")
    return bundle


@pytest.fixture
def new_csv(tmp_path):
    rows = np.vstack([readings(300, 3)[0], [[9, 9, -9, 9]]])
    np.savetxt(tmp_path / "new.csv", rows, "%.9g", ",", header="p,q,r,s", comments="")
    return tmp_path / "new.csv", rows
