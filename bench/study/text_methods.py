"""The methods that the study compares, and their figures on validation and test rows."""

from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import edgeuq
from edgeuq.bench import compare, evaluate
from edgeuq.calibration import calibrate

# Each is the bundle that has it, and the options of `score`. K is the default, 20.
METHODS = {
    "softmax": ("plain", {}),
    "PL-variance": ("plain", {"measure": "pl-variance"}),
    "Mean MC": ("plain", {"method": "mc"}),
    "dropout entropy": ("plain", {"method": "mc", "measure": "dropout-entropy"}),
    "temperature": ("temperature", {}),
    "hybrid": ("fitted", {"measure": "hybrid"}),
    "laplace": ("fitted", {"method": "laplace"}),
    "ensemble": ("fitted", {"method": "ensemble"}),
}
ALL_LAYERS = {"MC in all layers": ("all", {"method": "mc"})}
RATES = (0.05, 0.1, 0.2, 0.3, 0.5, 0.7)
_SEEDS = 5


@dataclass(frozen=True)
class Rows:
    encoded: edgeuq.EncodedRows
    labels: np.ndarray

    def __getitem__(self, rows: slice) -> "Rows":
        return Rows(self.encoded[rows], self.labels[rows])


def bundle(folder: Path, name: str) -> Path:
    return folder / f"{name}.edgeuq"


def judge_methods(folder: Path, rows: Rows) -> dict:
    scores = {
        name: edgeuq.load(bundle(folder, home)).score(rows.encoded, **options)
        for name, (home, options) in METHODS.items()
    }
    return {name: _judge(each, scores["softmax"], rows.labels) for name, each in scores.items()}


def judge_all_layers(folder: Path, texts: list[str], rows: Rows) -> dict:
    model = edgeuq.load(bundle(folder, "plain"))
    plain = model.score(rows.encoded)
    scores = {
        "softmax": plain,
        "Mean MC": model.score(rows.encoded, method="mc"),
        "MC in all layers": edgeuq.load(bundle(folder, "all")).score(texts, method="mc"),
    }
    return {name: _judge(each, plain, rows.labels) for name, each in scores.items()}


def judge_measures(folder: Path, rows: Rows) -> dict:
    """Each measure's AURC, less that of least-confidence under the same method."""
    model = edgeuq.load(bundle(folder, "fitted"))
    found = {}
    for method in ("softmax", "mc"):
        default = model.score(rows.encoded, method=method)
        for measure in default.measures[1:]:
            scores = model.score(rows.encoded, method=method, measure=measure)
            found[f"{method} {measure}"] = astuple(compare(scores, default, rows.labels)["aurc"])
    return found


def judge_calibrators(folder: Path, rows: Rows) -> dict:
    """The mean NLL and ECE over two halves of the rows, each calibrated on the other."""
    halves, scratch = (rows[::2], rows[1::2]), bundle(folder, "scratch")
    found = {}
    for calibrator in ("none", "temperature", "auto"):
        figures = []
        for known, new in (halves, halves[::-1]):
            home = bundle(folder, "plain")
            if calibrator != "none":
                options = {"method": "softmax", "calibrator": calibrator, "force": True}
                calibrate((known.encoded, known.labels), home, output=scratch, **options)
                home = scratch
            metrics = evaluate(edgeuq.load(home).score(new.encoded), new.labels, ()).metrics
            figures.append([metrics["nll"].value, metrics["ece"].value])
        found[calibrator] = dict(zip(("nll", "ece"), np.mean(figures, 0), strict=True))
    return found


def sweep_rate(folder: Path, rows: Rows) -> dict:
    model = edgeuq.load(bundle(folder, "plain"))
    plain = model.score(rows.encoded)
    return {
        rate: _judge(model.score(rows.encoded, method="mc", dropout_rate=rate), plain, rows.labels)
        for rate in RATES
    }


def sweep_k(folder: Path, rows: Rows, ks: tuple[int, ...]) -> dict:
    """Means over seeds. `error` is the distance from the probabilities at five times the last K."""
    model = edgeuq.load(bundle(folder, "plain"))
    pieces = [rows.encoded[at : at + 100] for at in range(0, len(rows.labels), 100)]
    limit = np.concatenate(
        [model.score(each, method="mc", k=5 * ks[-1], seed=-1).probabilities for each in pieces]
    )
    truth = np.array(model.labels) == rows.labels[:, None]

    def figures(masks: str, k: int, seed: int) -> list[float]:
        scores = model.score(rows.encoded, method="mc", k=k, seed=seed, masks=masks, raw=True)
        wrong = scores.prediction != rows.labels
        return [
            np.abs(scores.probabilities - limit).sum(1).mean() / 2,
            -np.log(scores.probabilities[truth]).mean(),
            roc_auc_score(wrong, scores.uncertainty),
            roc_auc_score(wrong, scores.dropout_entropy),
        ]

    def means(masks: str, k: int) -> dict[str, float]:
        found = np.mean([figures(masks, k, seed) for seed in range(_SEEDS)], 0)
        return dict(zip(("error", "nll", "error_auroc", "votes_auroc"), found, strict=True))

    return {masks: {k: means(masks, k) for k in ks} for masks in ("stratified", "independent")}


def _judge(scores: edgeuq.Scores, baseline: edgeuq.Scores, labels: np.ndarray) -> dict:
    """Each figure is [value, low, high]; those of `less_softmax` are paired differences."""
    quality = evaluate(scores, labels, scores.measure)
    figures = quality.metrics | quality.measures[scores.measure].metrics
    differences = compare(scores, baseline, labels)
    return {name: astuple(each) for name, each in figures.items()} | {
        "less_softmax": {name: astuple(differences[name]) for name in ("nll", "aurc")}
    }
