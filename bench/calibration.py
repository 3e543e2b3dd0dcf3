"""Judge a calibrated bundle on test rows.

edgeuq calibrate DATA/sst2/validation.csv -b sst2.edgeuq
python bench/calibration.py DATA/sst2/test.csv sst2.edgeuq
"""

import argparse
from pathlib import Path

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import open_bundle
from edgeuq.modalities.sources import read_all
from edgeuq.runtime.inputs import read_truth
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.runtime.plan import make_plan
from edgeuq.tasks.classification.metrics import expected_calibration_error, negative_log_likelihood
from edgeuq.uncertainty.distributions import softmax
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.scores import Scores


def print_figures(scores: Scores, truth: Array) -> None:
    raw = softmax(scores.samples[:, 0])
    for name, metric in (("ECE", expected_calibration_error), ("NLL", negative_log_likelihood)):
        print(f"{name}: {metric(raw, truth):.4f} -> {metric(scores.probabilities, truth):.4f}")
    covered, size = scores.set[np.arange(len(truth)), truth].mean(), scores.set.sum(axis=1).mean()
    print(f"Sets cover {covered:.2%}, with a mean size of {size:.3f}")
    wrong = scores.prediction != np.array(scores.labels)[truth]
    print(f"Accepted: {1 - scores.defer.mean():.2%}, with {wrong[~scores.defer].mean():.2%} wrong")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("test", type=Path)
    parser.add_argument("bundle", type=Path)
    arguments = parser.parse_args()

    engine = open_engine(open_bundle(arguments.bundle), LoadOptions("cpu"))
    plan = make_plan(engine, ScoreOptions(Sampling(), coverage=0.95, max_error=0.05))
    test = read_all(arguments.test, engine.modality.reader)
    scores, truth = plan.score(test.inputs), read_truth(test, engine.bundle.manifest)
    print_figures(scores, truth)


if __name__ == "__main__":
    main()
