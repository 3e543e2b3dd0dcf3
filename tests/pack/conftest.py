import shutil

import numpy as np
import pytest

from edgeuq.calibration import calibrate
from edgeuq.fit import fit_head, fit_novelty
from tests.blob_files import write_blobs
from tests.blobs import CENTRES, blobs


@pytest.fixture(scope="session")
def fitted(mlp_bundle, tmp_path_factory):
    """The tiny MLP with every fitted head, novelty and a calibration."""
    folder = tmp_path_factory.mktemp("packed")
    bundle = shutil.copytree(mlp_bundle, folder / "fitted.edgeuq")
    train, ood = write_blobs(folder / "train.csv", 200, seed=1), folder / "ood.csv"
    far = np.random.default_rng(3).normal([7, 0, 0, 5], 1, (50, 4))
    np.savetxt(ood, far, "%f", ",", header="x1,x2,x3,x4", comments="")
    for method in ("ensemble", "laplace", "bbb"):
        fit_head(method, train, bundle)
    fit_head("prior", train, bundle, ood=ood)
    fit_novelty(train, bundle)
    # Classes further apart than in training, so that few rows can show a low error.
    rows, classes = blobs(1000, seed=2)
    table = np.column_stack([rows + 0.6 * CENTRES[classes], np.array(list("abc"))[classes]])
    np.savetxt(folder / "new.csv", table, "%s", ",", header="x1,x2,x3,x4,label", comments="")
    calibrate(folder / "new.csv", bundle)
    return bundle
