"""Measure early exit against the full pass, on a test file that chose nothing.

python bench/early_exit.py fit DATA sst2 sst2.edgeuq
python bench/early_exit.py measure DATA sst2 sst2-0.98.edgeuq sst2-0.99.edgeuq -o RESULTS.json
"""

import argparse
import dataclasses
import json
import time
from pathlib import Path

import numpy as np

import edgeuq
from edgeuq.bench.cost.machine import describe_machine
from edgeuq.bundle import open_bundle
from edgeuq.fit.exits.fitting import read_rows, store_exits
from edgeuq.modalities.reading import read_all
from edgeuq.modalities.text.reader import TextReader
from edgeuq.runtime.engine.opening import LoadOptions, open_engine
from edgeuq.runtime.given_rows import read_truth
from edgeuq.tables import ReadOptions
from edgeuq.uncertainty.ranking import auroc

BLOCK = 20  # rows in a turn, so that each side runs with its own weights in the cache
PIECES = 2  # turns over the whole file, so that a drift of the machine falls on every side


def fit(arguments: argparse.Namespace) -> None:
    """What `edgeuq fit exits` does, with the heads trained once for all the agreements."""
    from edgeuq.fit.exits.teaching import study_exits

    folder, source = arguments.data / arguments.task, arguments.bundle
    engine = open_engine(open_bundle(source), LoadOptions("cpu"))
    files = folder / "train.csv", folder / "validation.csv"
    rows = read_rows(engine, *files, max(arguments.agreement), ReadOptions())
    study = study_exits(engine, *rows, lambda step, fraction: None)
    for agreement in arguments.agreement:
        output = source.with_stem(f"{source.stem}-{agreement}")
        print(output.name, store_exits(study, agreement, output, force=True))


def in_turns(models: list[edgeuq.Predictor], turns: list[list[list[str]]], method: str):
    """Each model's seconds and scores for every call. A turn is a list of calls."""
    seconds, scores = [[] for _ in models], [[] for _ in models]
    for number, calls in enumerate(turns):
        for at in range(len(models))[:: -1 if number % 2 else 1]:
            for texts in calls:
                began = time.perf_counter()
                scores[at].append(models[at].score(texts, method=method, raw=True).fields())
                seconds[at].append(time.perf_counter() - began)
    return np.array(seconds), scores


def measure(arguments: argparse.Namespace) -> None:
    bundles, method = [open_bundle(path) for path in arguments.bundle], arguments.method
    rows = read_all(arguments.data / arguments.task / "test.csv", TextReader())
    truth = np.array(bundles[0].manifest.labels)[read_truth(rows, bundles[0].manifest)]
    models = [edgeuq.load(bundles[0].folder, device="cpu")]
    models += [edgeuq.load(each.folder, device="cpu", early_exit=True) for each in bundles]

    chosen = np.random.default_rng(0).permutation(len(truth))[: arguments.timed_rows]
    alone = [[rows.inputs[at]] for at in chosen]
    in_turns(models, [[rows.inputs[:BLOCK], *alone[:BLOCK]]], method)
    turns = [alone[start : start + BLOCK] for start in range(0, len(alone), BLOCK)]
    one_row, _ = in_turns(models, turns, method)
    pieces = np.array_split(np.arange(len(truth)), PIECES)
    whole, scored = in_turns(models, [[rows.take(piece).inputs] for piece in pieces], method)

    fields = [{n: np.concatenate([p[n] for p in parts]) for n in parts[0]} for parts in scored]
    sides = []
    for at, found in enumerate(fields):
        wrong = found["prediction"] != truth
        side = {
            "asked_agreement": bundles[at - 1].manifest.early_exit.agreement if at else None,
            "agreement": np.mean(found["prediction"] == fields[0]["prediction"]),
            "accuracy": 1 - wrong.mean(),
            "error_auroc": auroc(found["uncertainty"], wrong),
            "mean_blocks": found["exit"].mean() if at else None,
            "one_row_mean_ms": 1000 * one_row[at].mean(),
            "one_row_p95_ms": 1000 * np.percentile(one_row[at], 95),
            "one_row_speed_up": one_row[0].mean() / one_row[at].mean(),
            "whole_file_seconds": whole[at].sum(),
            "whole_file_speed_up": whole[0].sum() / whole[at].sum(),
        }
        sides.append({name: value and round(float(value), 4) for name, value in side.items()})
    for name in sides[0]:
        print(f"{name:20}", *(f"{side[name] or '-':>10}" for side in sides))
    if arguments.output:
        results = {
            "task": arguments.task,
            "precision": bundles[0].manifest.precision,
            "method": method,
            "rows": len(truth),
            "timed_rows": len(alone),
            "machine": dataclasses.asdict(describe_machine()),
            "full_pass": sides[0],
            "early_exit": sides[1:],
        }
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    steps = parser.add_subparsers(required=True)
    fitting, measuring = steps.add_parser("fit"), steps.add_parser("measure")
    for step, run in ((fitting, fit), (measuring, measure)):
        step.set_defaults(run=run)
        step.add_argument("data", type=Path, help="the folder that holds the data sets")
        step.add_argument("task", help="the data set that the model knows, such as sst2")
    fitting.add_argument("bundle", type=Path, help="gets a copy beside it for each agreement")
    fitting.add_argument("--agreement", type=float, nargs="+", default=[0.98, 0.99])
    measuring.add_argument("bundle", type=Path, nargs="+", help="one model's, with exits")
    measuring.add_argument("--method", default="softmax")
    measuring.add_argument("--timed-rows", type=int, default=400, help="scored one at a time")
    measuring.add_argument("-o", "--output", type=Path, help="write the figures as JSON")
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
