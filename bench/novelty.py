"""Measure what novelty adds to one row's latency.

edgeuq fit novelty DATA/sst2/train.csv -b sst2.edgeuq
python bench/novelty.py DATA/sst2/validation.csv sst2.edgeuq
"""

import argparse
import dataclasses
import time
from pathlib import Path

import numpy as np

from edgeuq.bundle import open_bundle
from edgeuq.modalities.sources import read_all
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.runtime.plan import ScorePlan, make_plan
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.samplers import Sampling

WARM_UP = 5


def print_latency(plan: ScorePlan, texts: list[str]) -> None:
    # The same sessions serve both sides, so that only the fitted part differs.
    sides = (dataclasses.replace(plan, novelty=None, views=(), measures=plan.head.measures()), plan)
    for text in texts[:WARM_UP]:
        plan.score([text])

    seconds = np.zeros((2, len(texts)))
    for row, text in enumerate(texts):  # they take turns, so that both meet the same weather
        for side in (0, 1) if row % 2 else (1, 0):
            began = time.perf_counter()
            sides[side].score([text]).fields()
            seconds[side, row] = time.perf_counter() - began
    without, added = np.median(seconds[0]), np.median(seconds[1] - seconds[0])
    print(f"One row, p50: {without * 1e3:.2f} ms without novelty")
    print(f"Median added: {added * 1e3:.3f} ms ({added / without:.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a file of texts")
    parser.add_argument("bundle", type=Path, help="a bundle with novelty fitted")
    parser.add_argument("--timed-rows", type=int, default=400)
    arguments = parser.parse_args()

    engine = open_engine(open_bundle(arguments.bundle), LoadOptions("cpu"))
    plan = make_plan(engine, ScoreOptions(Sampling(), raw=True))
    if plan.novelty is None:
        parser.error("run `edgeuq fit novelty` on the bundle first")
    texts = read_all(arguments.data, engine.modality.reader, labelled=False).inputs
    step = max(1, len(texts) // arguments.timed_rows)
    print_latency(plan, texts[::step][: arguments.timed_rows])


if __name__ == "__main__":
    main()
