"""Measure the classification heads: the cost of fitting one, their quality, and their latency.

python bench/heads.py fit DATA clinc150 clinc.edgeuq --method prior    # and each other method
python bench/heads.py judge DATA clinc150 clinc.edgeuq
python bench/heads.py time DATA sst2 sst2.edgeuq

`fit` does what `edgeuq fit` does, but keeps the encoded rows in --cache and times the rest.
"""

import argparse
import resource
import time
from functools import partial
from pathlib import Path

import numpy as np

from edgeuq.bench.intervals import median
from edgeuq.bench.latency import take_turns
from edgeuq.bundle import open_bundle
from edgeuq.fit.heads.examples import Encoded, Examples, encode, hold_out
from edgeuq.fit.heads.pipeline import store_head
from edgeuq.fit.heads.recipe import make_recipe
from edgeuq.modalities.sources import read_all
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.inputs import read_truth
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.runtime.plan import ScorePlan, make_plan
from edgeuq.tables import Rows
from edgeuq.tables.rows import row_hashes
from edgeuq.tasks.classification.metrics import accuracy, log_losses
from edgeuq.uncertainty.metrics import auroc
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.samplers import Sampling

NOVEL = "clinc150_oos"
MEASURES = ("least_confidence", "mutual_information", "energy")
TIMED_ROWS = 200


def read(engine: Engine, folder: Path, split: str) -> Rows:
    return read_all(
        min(folder.glob(f"{split}.csv*")), engine.modality.reader, labelled=folder.name != NOVEL
    )


def encoded_training_rows(engine: Engine, folder: Path, cache: Path) -> Encoded:
    path = cache / f"{engine.bundle.weights_id}-{folder.name}.npz"
    if not path.exists():
        rows = read(engine, folder, "train")
        truth = np.zeros(len(rows), int)
        truth = truth if folder.name == NOVEL else read_truth(rows, engine.bundle.manifest)
        cache.mkdir(exist_ok=True)
        np.savez(path, **vars(encode(engine, rows, truth, lambda step, fraction: None)))
    return Encoded(**np.load(path))


def fit(engine: Engine, arguments: argparse.Namespace) -> None:
    from edgeuq.fit.heads.trainers import train_head

    method, bundle, folder = arguments.method, engine.bundle, arguments.data / arguments.task
    known, novel = (
        encoded_training_rows(engine, each, arguments.cache)
        for each in (folder, arguments.data / NOVEL)
    )
    hashes = row_hashes(read(engine, folder, "train").inputs)
    examples = Examples(hold_out(known), hashes, hold_out(novel) if method == "prior" else None)
    recipe = make_recipe(bundle, method, has_ood=method == "prior")
    start = time.perf_counter()
    trained = train_head(recipe, examples, bundle.manifest, lambda step, fraction: None)
    store_head(bundle, method, trained.head, trained.content, hashes)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"{method:9} {len(known):,} rows in {seconds:.1f} s, "
        f"peak memory {peak * 1024 / 1e9:.2f} GB, head {len(trained.content) / 1e6:.2f} MB"
    )


def judge(engine: Engine, arguments: argparse.Namespace) -> None:
    known, novel = (read(engine, arguments.data / name, "test") for name in (arguments.task, NOVEL))
    labels = read_truth(known, engine.bundle.manifest)
    plans = every_method(engine)
    methods = tuple(plan.method for plan in plans.values())
    drawn = engine.draw(engine.prepare(known.inputs + novel.inputs), methods, ("last", "middle"))
    for (name, plan), draws in zip(plans.items(), drawn, strict=True):
        scores = plan.summarise(draws)
        is_novel = np.arange(len(scores)) >= len(labels)
        chances = scores.probabilities[~is_novel]
        aurocs = (
            f"{measure} {auroc(getattr(scores, measure), is_novel):.4f}"
            for measure in MEASURES
            if measure in plan.measures
        )
        print(
            f"{name:9} accuracy {accuracy(chances.argmax(axis=1), labels):.4f}"
            f"  NLL {log_losses(chances, labels).mean():.3f}"
            f"  out-of-scope AUROC: {', '.join(aurocs)}"
        )


def time_rows(engine: Engine, arguments: argparse.Namespace) -> None:
    def answer(plan: ScorePlan, text: str) -> None:
        plan.score([text]).fields()

    plans, random = every_method(engine), np.random.default_rng(0)
    texts = read(engine, arguments.data / arguments.task, "validation").inputs[: 5 + TIMED_ROWS]
    rounds = [[partial(answer, plan, text) for plan in plans.values()] for text in texts]
    seconds = np.array([take_turns(tasks, random, time.perf_counter) for tasks in rounds])[5:]
    for name, own in zip(plans, seconds.T, strict=True):
        added = median(own / seconds[:, 0] - 1)
        print(
            f"{name:9} p50 {1000 * np.median(own):.2f} ms, {added.value:+.1%} against softmax "
            f"(95%: {added.low:+.1%} to {added.high:+.1%})"
        )


def every_method(engine: Engine) -> dict[str, ScorePlan]:
    heads = engine.bundle.manifest.heads
    return {name: make_plan(engine, ScoreOptions(Sampling(name), raw=True)) for name in heads}


def main() -> None:
    steps = {"fit": fit, "judge": judge, "time": time_rows}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("step", choices=steps)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("task", help="the data set that the model knows, such as clinc150")
    parser.add_argument("bundle", type=Path, help="`fit` adds its head to this")
    parser.add_argument("--method", default="ensemble")
    parser.add_argument("--cache", type=Path, default=Path("encoded"))
    arguments = parser.parse_args()
    steps[arguments.step](open_engine(open_bundle(arguments.bundle), LoadOptions("cpu")), arguments)


if __name__ == "__main__":
    main()
