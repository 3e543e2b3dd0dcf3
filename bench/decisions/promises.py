"""How often a calibration file leads to a broken promise, and how many rows are accepted.

    python bench/decisions/promises.py DATA sst2.edgeuq

DATA holds the folders `sst2`, `clinc150` and `pump`, and the bundle is DistilBERT's. Each model's
logits are computed once, and a bundle that passes them through is calibrated on every file. A file
is drawn from a population, and breaks a promise if the rate over all of that is above the limit.
"""

import argparse
import contextlib
import tarfile
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from onnxruntime import InferenceSession
from scipy.special import expit
from sklearn.datasets import make_classification
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import edgeuq
from edgeuq.calibration import calibrate
from edgeuq.export import export
from edgeuq.pack import pack

WINDOW, STRIDE, SETTLING = 20, 10, 120  # in readings, of which there is about one a second


@dataclass
class Population:
    logits: np.ndarray
    truth: np.ndarray
    groups: np.ndarray | None = None

    def draw(self, rng, count):
        """So many rows, or whole groups, with replacement: their places, and their groups."""
        if self.groups is None:
            return rng.integers(len(self.truth), size=count), None
        chosen = rng.choice(np.unique(self.groups), count)
        members = [np.flatnonzero(self.groups == group) for group in chosen]
        return np.concatenate(members), np.repeat(range(count), list(map(len, members)))


def two_classes(margins):
    return np.column_stack([-margins / 2, margins / 2])


def new_rows(folder):
    return pd.concat([pd.read_csv(folder / f"{name}.csv") for name in ("validation", "test")])


def sst2(data, bundle):
    rows, model = new_rows(data / "sst2"), edgeuq.load(bundle)
    scores = model.score(list(rows.text), raw=True)
    truth = rows.label.astype(str).str.upper().isin(["1", "POSITIVE"])
    return Population(np.log(scores.probabilities), truth.to_numpy(int))


def clinc150(data):
    train, rows = pd.read_csv(data / "clinc150/train.csv"), new_rows(data / "clinc150")
    model = make_pipeline(TfidfVectorizer(sublinear_tf=True), LogisticRegression(C=20))
    model.fit(train.text, train.label)
    return Population(model.decision_function(rows.text), model.classes_.searchsorted(rows.label))


def pump(data):
    """Every third recording trains a detector, on how far a window lies from the first readings."""
    features, truth, groups = [], [], []
    with tarfile.open(data / "pump/recordings.tar.gz") as archive:
        names = sorted(n for n in archive.getnames() if n.endswith(".csv") and "free" not in n)
        for group, name in enumerate(names):
            table = pd.read_csv(archive.extractfile(name), sep=";")
            values = table.iloc[:, 1:9].to_numpy()
            values = (values - values[:SETTLING].mean(0)) / (values[:SETTLING].std(0) + 1e-6)
            windows = sliding_window_view(values, WINDOW, axis=0)[::STRIDE]
            features.append(np.log1p(np.hstack([np.abs(windows.mean(2)), windows.std(2)])))
            truth.append(table.anomaly.to_numpy(int)[WINDOW // 2 :: STRIDE][: len(windows)])
            groups.append(np.full(len(windows), group))
    features, truth, groups = map(np.concatenate, (features, truth, groups))
    trains = groups % 3 == 0
    model = make_pipeline(StandardScaler(), LogisticRegression(C=0.1))
    margins = model.fit(features[trains], truth[trains]).decision_function(features[~trains])
    return Population(two_classes(margins), truth[~trains], groups[~trains])


def simulated(spread, wrong_groups=None):
    """A calibrated model, but for that share of the groups of 20, in which it is always wrong."""
    rng = np.random.default_rng(0)
    margins = rng.normal(0, spread, 40_000)
    truth = rng.random(len(margins)) < expit(margins)
    if wrong_groups is None:
        return Population(two_classes(margins), truth.astype(int))
    groups = np.arange(len(margins)) // 20
    truth = np.where(groups < wrong_groups * (groups.max() + 1), margins < 0, truth)
    return Population(two_classes(margins), truth.astype(int), groups)


def passing_through(classes, folder):
    """It ignores its last number, which makes a row that is drawn twice two rows."""
    text = f"g (float[n, {classes + 1}] x) => (float[n, {classes}] y) {{ y = MatMul(x, w) }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    weights = np.eye(classes + 1, classes, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, folder / "model.onnx")
    return export(folder / "model.onnx", folder / "model.edgeuq", output_kind="logits").path


def rate(scores, truth, limit):
    """The share that the limit bounds."""
    if "coverage" in limit:
        return 1 - scores.set[np.arange(len(truth)), truth].mean()
    wrong = (scores.prediction.astype(int) != truth) & ~scores.defer
    return wrong[truth == 1].mean() if "max_miss" in limit else wrong[~scores.defer].mean()


def measure(title, population, count, limits, files, named=False, by_class=False, **options):
    rng, truth = np.random.default_rng(1), population.truth
    rows = np.column_stack([population.logits, np.zeros(len(truth))])
    found = np.full((len(limits), files, 2), np.nan)
    with tempfile.TemporaryDirectory() as folder:
        bundle = passing_through(rows.shape[1] - 1, Path(folder))
        for file in range(files):
            at, groups = population.draw(rng, count)
            at = at[truth[at].argsort()] if by_class else at
            drawn = np.column_stack([rows[at, :-1], np.arange(len(at))])
            given = options | ({"groups": groups} if named else {})
            calibrate((drawn, truth[at]), bundle, force=True, threads=1, **given)
            model = edgeuq.load(bundle, threads=1)
            for place, limit in enumerate(limits):
                with contextlib.suppress(edgeuq.OptionError):
                    scores = model.score(rows, **limit)
                    accepted = 1 if "coverage" in limit else 1 - scores.defer.mean()
                    found[place, file] = rate(scores, truth, limit), accepted
    for limit, (rates, accepted) in zip(limits, found.transpose(0, 2, 1), strict=True):
        ((name, level),) = limit.items()
        level = level["1"] if name == "max_miss" else level
        figures = f"{np.nan_to_num(accepted).mean():.1%} | {(rates > level).mean():.1%}"
        if name == "coverage":
            figures = f"{1 - np.nanmean(rates):.1%} covered | "
        flag = f"`--{name.replace('_', '-')} {level}`"
        print(f"| {title} | {flag} | {figures} | {np.isnan(rates).mean():.1%} |", flush=True)


def errors(*levels):
    return [{"max_error": level} for level in levels]


def neighbours(files):
    """Scores that come in blocks. Each file's sets are formed in Python and in a pack."""
    features, truth = make_classification(30_000, n_informative=5, n_classes=3, random_state=0)
    model = KNeighborsClassifier(15).fit(features[:10_000], truth[:10_000])
    logits, truth = np.log(model.predict_proba(features[10_000:]).clip(1e-7)), truth[10_000:]
    rows = np.column_stack([logits, np.arange(len(truth))]).astype(np.float32)
    rng, covered, differing = np.random.default_rng(1), [], 0
    with tempfile.TemporaryDirectory() as folder:
        bundle = passing_through(3, Path(folder))
        for _ in range(files):
            at = rng.choice(len(truth), 1000, replace=False)
            calibrate((rows[at], truth[at]), bundle, force=True)
            sets = edgeuq.load(bundle).score(rows, coverage=0.9).set
            packed = pack(Path(folder, "packed.onnx"), bundle, coverage=0.9, force=True).path
            differing += (InferenceSession(packed).run(["set"], {"x": rows})[0] != sets).sum()
            covered.append(sets[np.arange(len(truth)), truth].mean())
    print(
        f"15 neighbours, --coverage 0.9: {np.mean(covered):.1%} covered, from {min(covered):.1%} "
        f"to {max(covered):.1%}. A pack differs in {differing} places."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("bundle")
    parser.add_argument("--files", type=int, default=200)
    parser.add_argument("--only", nargs="+", default="sst2 clinc150 hard pump groups ties".split())
    given = parser.parse_args()
    files = given.files
    warnings.simplefilter("ignore")
    print("| Calibration file | Limit | Accepted | Broken | Refused |")
    print("| --- | --- | --: | --: | --: |")
    if "sst2" in given.only:
        texts = sst2(given.data, given.bundle)
        measure("SST-2, 872 rows", texts, 872, errors(0.05, 0.03), files)
        measure("The same, sorted by class", texts, 872, errors(0.05, 0.03), files, by_class=True)
    if "clinc150" in given.only:
        intents, limits = clinc150(given.data), [*errors(0.05, 0.02), {"coverage": 0.95}]
        measure("CLINC150, 1,000 rows", intents, 1000, limits, files)
        measure("The same, with `bias`", intents, 1000, limits, files, calibrator="bias")
        skew = np.random.default_rng(0).normal(0, 1, intents.logits.shape[1])
        skewed = Population(intents.logits + skew, intents.truth)
        measure("The same, of a skewed model", skewed, 1000, limits, files, calibrator="bias")
    if "hard" in given.only:
        for count in (872, 3000):
            measure(f"30% errors, {count:,} rows", simulated(1.2), count, errors(0.2, 0.15), files)
    if "pump" in given.only:
        windows, limits = pump(given.data), [{"max_miss": {"1": 0.25}}]
        measure("Pump, 12 recordings", windows, 12, limits, files)
        measure("The same, with groups named", windows, 12, limits, files, named=True)
    if "groups" in given.only:
        for count, wrong in ((12, 0.06), (60, 0.06), (60, 0.03), (200, 0.03), (200, 0)):
            title = f"{count} groups of 20, {wrong:.0%} wholly wrong"
            measure(title, simulated(12, wrong), count, errors(0.05), files)
            measure("The same, named", simulated(12, wrong), count, errors(0.05), files, named=True)
    if "ties" in given.only:
        neighbours(files)


if __name__ == "__main__":
    main()
