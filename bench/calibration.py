"""Judge a calibrated bundle on test rows, and show how much its ECE owes to the split.

edgeuq calibrate DATA/sst2/validation.csv -b sst2.edgeuq
python bench/calibration.py DATA/sst2/validation.csv DATA/sst2/test.csv sst2.edgeuq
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
from edgeuq.tasks.classification.curves import apply_curve, fit_curve, tune_curve
from edgeuq.tasks.classification.metrics import expected_calibration_error, negative_log_likelihood
from edgeuq.uncertainty.distributions import softmax
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.scores import Scores

SPLITS = 100
CALIBRATORS = {
    "a temperature": lambda logits, labels: fit_curve(logits, labels, pieces=1),
    "the cross-validated choice": lambda logits, labels: tune_curve(logits, labels)[0],
}


def print_figures(scores: Scores, truth: Array) -> None:
    raw = softmax(scores.samples[:, 0])
    for name, metric in (("ECE", expected_calibration_error), ("NLL", negative_log_likelihood)):
        print(f"{name}: {metric(raw, truth):.4f} -> {metric(scores.probabilities, truth):.4f}")
    covered, size = scores.set[np.arange(len(truth)), truth].mean(), scores.set.sum(axis=1).mean()
    print(f"Sets cover {covered:.2%}, with a mean size of {size:.3f}")
    wrong = scores.probabilities.argmax(axis=1) != truth
    print(f"Accepted: {1 - scores.defer.mean():.2%}, with {wrong[~scores.defer].mean():.2%} wrong")


def print_other_splits(logits: Array, labels: Array, test_logits: Array, truth: Array) -> None:
    random = np.random.default_rng(0)
    halves = [random.permutation(len(labels))[: len(labels) // 2] for _ in range(SPLITS)]
    for name, fit in CALIBRATORS.items():
        calibrated = (apply_curve(test_logits, fit(logits[half], labels[half])) for half in halves)
        errors = [expected_calibration_error(softmax(each[:, 0]), truth) for each in calibrated]
        low, median, high = np.quantile(errors, [0.1, 0.5, 0.9])
        print(f"ECE of {name} over {SPLITS} splits: {median:.4f} (80%: {low:.4f} to {high:.4f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("calibration", type=Path, help="the file that calibrated the bundle")
    parser.add_argument("test", type=Path)
    parser.add_argument("bundle", type=Path)
    arguments = parser.parse_args()

    engine = open_engine(open_bundle(arguments.bundle), LoadOptions("cpu"))
    plan = make_plan(engine, ScoreOptions(Sampling(), coverage=0.95, max_error=0.05))
    known, test = (
        read_all(path, engine.modality.reader) for path in (arguments.calibration, arguments.test)
    )
    scores, truth = plan.score(test.inputs), read_truth(test, engine.bundle.manifest)
    print_figures(scores, truth)
    logits, labels = (
        plan.score(known.inputs).samples,
        read_truth(known, engine.bundle.manifest),
    )
    print_other_splits(logits, labels, scores.samples, truth)


if __name__ == "__main__":
    main()
