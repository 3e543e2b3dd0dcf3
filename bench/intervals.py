"""Measure the coverage of every method's 90% intervals, against the band that chance allows.

python bench/intervals.py DATA > bench/results/intervals.txt
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import betabinom
from tabular import export_trained_mlp

import edgeuq
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_head
from edgeuq.tasks.regression.metrics import gaussian_log_losses, root_mean_squared_error

HEADS = ("ensemble", "laplace", "bbb", "gaussian", "quantile")
COVERAGE = 0.9


def band(threshold_rows: int, test_rows: int) -> np.ndarray:
    """The central 99% of the share covered, over draws of both sets of rows."""
    rank = math.ceil(round((threshold_rows + 1) * COVERAGE, 9))
    return (
        np.array(betabinom(test_rows, rank, threshold_rows + 1 - rank).interval(0.99)) / test_rows
    )


def study(data: Path, scratch: Path) -> None:
    bundle = export_trained_mlp(data / "train.csv", scratch / "model.edgeuq", dropout=0.05)
    for method in HEADS:
        fit_head(method, data / "train.csv", bundle)
    threshold_rows = calibrate(data / "validation.csv", bundle)[0].threshold_rows
    test = np.loadtxt(data / "test.csv", delimiter=",", skiprows=1)
    rows, targets = test[:, :-1], test[:, -1]
    low, high = band(threshold_rows, len(test))
    print(f"{data.name}: {threshold_rows} threshold rows, {len(test)} test rows")
    print(f"  band {low:.3f} to {high:.3f}")
    model = edgeuq.load(bundle)
    for method in model.methods:
        scores = model.score(rows, method=method, coverage=COVERAGE)
        covered = np.mean((scores.lower <= targets) & (targets <= scores.upper))
        verdict = "within" if low <= covered <= high else "OUTSIDE"
        print(
            f"  {method:9} coverage {covered:.3f} {verdict}"
            f"  width {np.mean(scores.upper - scores.lower):#.4g}"
            f"  RMSE {root_mean_squared_error(scores.prediction, targets):#.4g}"
            f"  NLL {gaussian_log_losses(targets - scores.prediction, scores.std).mean():.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("sets", nargs="*", default=["power_plant", "kin8nm", "concrete"])
    arguments = parser.parse_args()
    for name in arguments.sets:
        with tempfile.TemporaryDirectory() as scratch:
            study(arguments.data / name, Path(scratch))


if __name__ == "__main__":
    main()
