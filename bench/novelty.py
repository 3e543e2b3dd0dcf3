"""Measure how well novelty finds out-of-scope rows, and what it adds to one row's latency.

edgeuq fit novelty DATA/sst2/train.csv -b sst2.edgeuq
python bench/novelty.py DATA sst2 sst2.edgeuq
"""

import argparse
import copy
import dataclasses
import time
from pathlib import Path

import numpy as np

from edgeuq.bundle import open_bundle
from edgeuq.modalities.reading import read_all
from edgeuq.runtime.engine.opening import LoadOptions, open_engine
from edgeuq.runtime.engine.running import Engine
from edgeuq.runtime.fitted_parts import read_novelty
from edgeuq.runtime.plan import ScorePlan, make_plan
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.ranking import auroc
from edgeuq.uncertainty.samplers import Sampling

MEASURES = ("least_confidence", "novelty", "hybrid")
BLOCK = 20  # rows in a row, so that threads which one side leaves spinning slow that side


def read_texts(engine: Engine, folder: Path, split: str) -> list[str]:
    path = min(folder.glob(f"{split}.csv*"))
    return read_all(path, engine.modality.reader, labelled=False).inputs


def print_auroc(plan: ScorePlan, known: list[str], novel: list[str]) -> None:
    engine = plan.engine
    (draws,) = engine.draw(engine.prepare(known + novel), (plan.method,), plan.views)
    scores = plan.summarise(draws)
    is_novel = np.arange(len(scores)) >= len(known)
    for measure in MEASURES:
        print(f"AUROC of {measure}: {auroc(getattr(scores, measure), is_novel):.4f}")
    for name, clusters in read_novelty(engine.bundle).views.items():
        distances = clusters.log_distance(draws.views[name])
        print(f"AUROC of the view {name} alone: {auroc(distances, is_novel):.4f}")


def print_latency(plan: ScorePlan, texts: list[str]) -> None:
    # The same sessions serve both sides, so that only the fitted part differs.
    engine = copy.copy(plan.engine)
    manifest = dataclasses.replace(engine.bundle.manifest, parts=())
    engine.bundle = dataclasses.replace(engine.bundle, manifest=manifest)
    sides = (make_plan(engine, ScoreOptions(Sampling())), plan)
    for text in texts[:BLOCK]:
        plan.score([text])

    seconds = np.zeros((2, len(texts)))
    for block, start in enumerate(range(0, len(texts), BLOCK)):
        for side in (0, 1) if block % 2 else (1, 0):
            for row, text in enumerate(texts[start : start + BLOCK], start):
                began = time.perf_counter()
                sides[side].score([text]).fields()
                seconds[side, row] = time.perf_counter() - began
    without, added = np.median(seconds[0]), np.median(seconds[1] - seconds[0])
    print(f"One row, p50: {without * 1e3:.2f} ms without novelty")
    print(f"Median added: {added * 1e3:.3f} ms ({added / without:.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("task", help="the data set that the model knows, such as sst2")
    parser.add_argument("bundle", type=Path, help="a bundle with novelty fitted")
    parser.add_argument("--split", default="test", choices=["validation", "test"])
    parser.add_argument("--only", choices=["auroc", "latency"])
    parser.add_argument("--timed-rows", type=int, default=400)
    arguments = parser.parse_args()

    engine = open_engine(open_bundle(arguments.bundle), LoadOptions("cpu"))
    plan = make_plan(engine, ScoreOptions(Sampling(), "novelty", raw=True))
    known = read_texts(engine, arguments.data / arguments.task, arguments.split)
    if arguments.only != "latency":
        novel = read_texts(engine, arguments.data / "clinc150_oos", arguments.split)
        print_auroc(plan, known, novel)
    if arguments.only != "auroc":
        step = max(1, len(known) // arguments.timed_rows)
        print_latency(plan, known[::step][: arguments.timed_rows])


if __name__ == "__main__":
    main()
