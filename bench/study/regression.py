"""Gal and Ghahramani's regression benchmark, run through edgeuq's public API.

Each split has a folder of networks, bundles and figures. A step whose file is there is skipped.
Every choice is made from the split's own validation rows, before its test rows are scored.
"""

import json
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from regression_networks import train_networks, write_network
from regression_splits import Split, as_rows, read_splits
from regression_table import markdown, read_published, summarise
from steps import kept, write_whole

import edgeuq
from edgeuq.bench import evaluate
from edgeuq.calibration import calibrate
from edgeuq.export import export
from edgeuq.fit import fit_head

K = 1000
HEADS = ("ensemble", "laplace", "gaussian")


@dataclass(frozen=True)
class Plan:
    splits: int
    steps: int
    rates: tuple[float, ...] = (0.005, 0.01, 0.05, 0.1)  # the published grid
    members: int = 5


SMALL, LARGE = Plan(splits=20, steps=6000), Plan(splits=1, steps=24_000)
PLANS = dict.fromkeys(("concrete", "energy", "wine_quality_red", "yacht"), SMALL)
PLANS |= dict.fromkeys(("kin8nm", "power_plant"), LARGE)
SMOKE = {"yacht": Plan(splits=1, steps=100, rates=(0.005, 0.1), members=2)}


def run(data: Path, work: Path, results: Path, smoke: bool = False) -> None:
    published, summaries = read_published(data), {}
    for name, plan in (SMOKE if smoke else PLANS).items():
        splits = read_splits(data / name, plan.splits)
        folder = work / "regression" / name
        trials = {folder / str(number): split for number, split in enumerate(splits)}
        rates, validation = develop(trials, plan)
        test = [
            kept(at / "test.json", partial(_judge_all, at, split.test))
            for at, split in trials.items()
        ]
        summaries[name] = summarise(rates, validation, test, published[name])
    results.mkdir(parents=True, exist_ok=True)
    lines = (f'"{name}":{json.dumps(s, separators=(",", ":"))}' for name, s in summaries.items())
    (results / "regression.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(markdown(summaries))


def develop(trials: dict[Path, Split], plan: Plan) -> tuple[list[float], list[dict]]:
    """All that comes before the test rows. Gives each split's rate and validation figures."""
    grid = [(at, rate) for at in trials for rate in plan.rates]
    _train(trials, grid, plan.steps, member=0)
    rates = {
        at: kept(at / "rate.json", partial(_choose_rate, at, split, plan.rates))
        for at, split in trials.items()
    }
    for member in range(1, plan.members):
        _train(trials, list(rates.items()), plan.steps, member)
    validation = [
        kept(at / "validation.json", partial(_fit_methods, at, split, rates[at], plan.members))
        for at, split in trials.items()
    ]
    return list(rates.values()), validation


def _train(
    trials: dict[Path, Split], wanted: list[tuple[Path, float]], steps: int, member: int
) -> None:
    paths = [_network_file(at, rate, member) for at, rate in wanted]
    if all(path.exists() for path in paths):
        return
    tables = [trials[at].standardised_train() for at, _ in wanted]
    networks = train_networks(tables, [rate for _, rate in wanted], steps, seed=member)
    for path, network in zip(paths, networks, strict=True):
        write_whole(path, partial(write_network, network))


def _choose_rate(folder: Path, split: Split, rates: tuple[float, ...]) -> float:
    def log_likelihood(rate: float) -> float:
        bundle = _export([_network_file(folder, rate, 0)], folder / "one.edgeuq", split)
        _calibrate(bundle, ("mc",), split)
        return _judge(edgeuq.load(bundle), "mc", split.validation)["log_likelihood"]

    return max(rates, key=log_likelihood)


def _fit_methods(folder: Path, split: Split, rate: float, members: int) -> dict:
    files = [_network_file(folder, rate, member) for member in range(members)]
    one = _export(files[:1], folder / "one.edgeuq", split)
    several = _export(files, folder / "several.edgeuq", split)
    for method in HEADS:
        fit_head(method, as_rows(split.train), one)
    _calibrate(one, ("mc", *HEADS), split)
    _calibrate(several, ("ensemble",), split)
    return _judge_all(folder, split.validation)


def _export(files: list[Path], bundle: Path, split: Split) -> Path:
    scaling = split.scaling()
    return export(
        files, bundle, force=True, sample="all", output_kind="value", preprocess=scaling
    ).path


def _calibrate(bundle: Path, methods: tuple[str, ...], split: Split) -> None:
    with warnings.catch_warnings():
        # Both are expected: the grid has rates that are too high, and the wines repeat rows.
        warnings.filterwarnings("ignore", ".* spread further than|.* used .* of these rows")
        calibrate(as_rows(split.validation), bundle, method=methods, k=K)


def _judge_all(folder: Path, table: np.ndarray) -> dict:
    one, several = (edgeuq.load(folder / f"{name}.edgeuq") for name in ("one", "several"))
    figures = {method: _judge(one, method, table) for method in ("mc", *HEADS)}
    return figures | {"exported_ensemble": _judge(several, "ensemble", table)}


def _judge(model: edgeuq.Predictor, method: str, table: np.ndarray) -> dict[str, float]:
    inputs, targets = as_rows(table)
    metrics = evaluate(model.score(inputs, method=method, k=K), targets).metrics
    return {"rmse": metrics["rmse"].value, "log_likelihood": -metrics["nll"].value}


def _network_file(folder: Path, rate: float, member: int) -> Path:
    return folder / f"rate-{rate}-member-{member}.onnx"
