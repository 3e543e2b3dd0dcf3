"""Measure the three limits and `--calibrator bias` on a simulated fault detector.

python bench/decisions/faults.py

A row is a window of three vibrating channels, and 3% of them carry a faint fault. The model is a
small CNN that is trained with class weights.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import edgeuq
from edgeuq.calibration import calibrate
from edgeuq.export import export
from edgeuq.fit import fit_novelty

CHANNELS, STEPS, FAULTY = 3, 64, 0.03
ERROR, MISS, NOVELTY = {"max_error": 0.005}, {"max_miss": {"fault": 0.05}}, {"max_novelty": 0.99}
COMBINATIONS = (ERROR, MISS, ERROR | NOVELTY, MISS | NOVELTY, ERROR | MISS, ERROR | MISS | NOVELTY)


def windows(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng, shape, time = np.random.default_rng(seed), (count, CHANNELS, 1), np.arange(STEPS)
    is_fault = rng.random(count) < FAULTY
    pitch, phase = rng.uniform(0.1, 0.5, shape), rng.uniform(0, 7, shape)
    hum = rng.lognormal(0, 0.3, shape) * np.sin(pitch * time + phase)
    rattle = rng.uniform(0.15, 0.6, (count, 1, 1)) * np.sin(1.9 * time + rng.uniform(0, 7, shape))
    noise = rng.normal(0, 0.3, (count, CHANNELS, STEPS))
    rows = hum + rattle * is_fault[:, None, None] + noise
    return rows.astype(np.float32), is_fault.astype(np.int64)


def train(rows: np.ndarray, truth: np.ndarray) -> torch.nn.Module:
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(
        *(nn.Conv1d(CHANNELS, 16, 9), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()),
        *(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2)),
    )
    loss = nn.CrossEntropyLoss(torch.tensor([1, (1 - FAULTY) / FAULTY]))
    optimiser = torch.optim.Adam(model.parameters(), 0.005)
    for batch in torch.randint(len(rows), (1200, 256)).numpy():
        optimiser.zero_grad()
        loss(model(torch.from_numpy(rows[batch])), torch.from_numpy(truth[batch])).backward()
        optimiser.step()
    return model.eval()


def show_biases(bundle: Path, validation: tuple, test: tuple) -> None:
    def show(title: str, chances: np.ndarray) -> None:
        print(f"{title}: mean p(fault) {chances.mean():.4f}, NLL {log_loss(test[1], chances):.4f}")

    print(f"True share of faults: {test[1].mean():.4f}")
    model = edgeuq.load(bundle, threads=1)
    show("raw", model.score(test[0], raw=True).probabilities[:, 1])
    known, new = (np.diff(model.score(each[0]).samples[:, 0]) for each in (validation, test))
    reference = LogisticRegression(C=1e6).fit(known, validation[1])
    show("scikit-learn", reference.predict_proba(new)[:, 1])
    for calibrator in ("auto", "bias"):
        calibrate(validation, bundle, calibrator=calibrator, threads=1)
        model.reload()
        show(calibrator, model.score(test[0]).probabilities[:, 1])


def show_stuck_channels(bundle: Path, rows: np.ndarray) -> None:
    model, rng, rows = edgeuq.load(bundle, threads=1), np.random.default_rng(5), rows[:5000]
    print(f"Test windows deferred as novel: {model.score(rows, **NOVELTY).defer.mean():.1%}")
    at = np.arange(len(rows)), rng.integers(CHANNELS, size=len(rows))
    for title, level in (("0", 0), ("its first value", rows[at][:, :1])):
        stuck = rows.copy()
        stuck[at] = level
        print(
            f"With one channel stuck at {title}: {model.score(stuck, **NOVELTY).defer.mean():.1%}"
        )


def show_promises(bundle: Path, population: tuple, draws: int, rows: int) -> None:
    """Calibration files are drawn from the population, so its own rates are the true ones."""
    model, rng = edgeuq.load(bundle, threads=1), np.random.default_rng(6)
    encoded, truth = model.encode(population[0]), population[1]
    found: list[list[tuple[float, float, float]]] = [[] for _ in COMBINATIONS]
    for _ in range(draws):
        drawn = rng.integers(len(truth), size=rows)
        calibrate((encoded[drawn], truth[drawn]), bundle, calibrator="bias", threads=1)
        model.reload()
        for limits, outcomes in zip(COMBINATIONS, found, strict=True):
            try:
                scores = model.score(encoded, **limits)
            except edgeuq.OptionError:  # a refusal promises nothing
                continue
            accepted, wrong = ~scores.defer, (scores.prediction == "fault") != truth
            missed = (wrong & accepted)[truth == 1].mean()
            outcomes.append((wrong[accepted].mean(), missed, accepted.mean()))
    for limits, outcomes in zip(COMBINATIONS, found, strict=True):
        errors, misses, accepted = np.array(outcomes).reshape(-1, 3).T
        figures = [f"refused {draws - len(errors)}", f"median accepted {np.median(accepted):.1%}"]
        if "max_error" in limits:
            figures.append(f"errors broken {(errors > ERROR['max_error']).sum()}")
        if "max_miss" in limits:
            figures.append(f"misses broken {(misses > MISS['max_miss']['fault']).sum()}")
        print(f"{' + '.join(limits)}, of {draws}: {', '.join(figures)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--rows", type=int, default=8000, help="in each calibration file")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", edgeuq.EdgeuqWarning)
    known, validation, test = windows(20_000, 1), windows(arguments.rows, 2), windows(40_000, 3)
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder, "faults.edgeuq")
        example = torch.from_numpy(known[0][:8])
        export(train(*known), bundle, example=example, labels="ok,fault")
        fit_novelty(known, bundle, holdout=validation[0], threads=1)
        show_biases(bundle, validation, test)
        show_stuck_channels(bundle, test[0])
        show_promises(bundle, test, arguments.draws, arguments.rows)


if __name__ == "__main__":
    main()
