"""Fit exits, and judge their answers on a test file that chose nothing.

python bench/early_exit.py fit DATA sst2 WORK/sst2.edgeuq
python bench/early_exit.py judge DATA sst2 WORK/sst2.edgeuq
python bench/early_exit.py novelty DATA clinc150 WORK/clinc150-0.98.edgeuq
python bench/early_exit.py pack DATA sst2 WORK/sst2-0.98.edgeuq
python bench/early_exit.py shuffle DATA clinc150 WORK/clinc150-int8-0.98.edgeuq

Each step adds to bench/results/early-exit.json. bench/peers/exits.py adds the times.
"""

import argparse
import dataclasses
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import edgeuq
from edgeuq.bench.intervals import share
from edgeuq.bundle import open_bundle, open_snapshot
from edgeuq.fit import fit_novelty
from edgeuq.fit.exits.pipeline import read_rows, store_exits
from edgeuq.fit.exits.thresholds import Trade, with_uncertainty
from edgeuq.pack import pack
from edgeuq.runtime.inputs import read_given, read_truth
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.uncertainty.evidence import Tally
from edgeuq.uncertainty.exits import DISSENT, EXIT
from edgeuq.uncertainty.metrics import auroc
from edgeuq.uncertainty.samplers import Sampling

AGREEMENTS = (0.98, 0.99)
RESULTS = Path(__file__).parent / "results/early-exit.json"


def with_exits(bundle: Path, agreement: float) -> Path:
    return bundle.with_stem(f"{bundle.stem}-{agreement}")


def record(bundle: Path, step: str, figures: dict) -> None:
    print(json.dumps(figures, indent=1))
    stored = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
    stored.setdefault(bundle.stem, {})[step] = rounded
    RESULTS.write_text(json.dumps(stored, indent=1, sort_keys=True) + "\n")


def shares(exits: np.ndarray) -> dict[str, float]:
    return {str(each): float(np.mean(exits == each)) for each in np.unique(exits)}


def fit(folder: Path, bundle: Path, threads: int | None) -> dict:
    """What `edgeuq fit exits` does, with the heads trained once for both agreements."""
    from edgeuq.fit.exits.study import study_exits

    engine = open_engine(open_snapshot(bundle), LoadOptions("cpu", threads))
    files = folder / "train.csv", folder / "validation.csv"
    training, held_out = read_rows(engine, *files, max(AGREEMENTS), None)
    study, figures = study_exits(engine, training, held_out, lambda step, fraction: None), {}
    for agreement in AGREEMENTS:
        fitted = store_exits(study, held_out.truth, agreement, with_exits(bundle, agreement), True)
        figures[str(agreement)] = {"dropped": fitted.dropped, "speed_up": fitted.speed_up}
        figures.setdefault("cpu_seconds", time.process_time())
    return figures


def judge(folder: Path, bundle: Path, threads: int | None) -> dict:
    manifest, figures = open_bundle(bundle).manifest, {}
    rows = read_given(folder / "test.csv", manifest, None)
    truth = read_truth(rows, manifest)
    for agreement in (None, *AGREEMENTS):
        opened = open_snapshot(with_exits(bundle, agreement) if agreement else bundle)
        engine = open_engine(opened, LoadOptions("cpu", threads, early_exit=bool(agreement)))
        views = (EXIT, DISSENT) if agreement else ()
        (draws,) = engine.draw(engine.prepare(rows.inputs), (engine.method(Sampling()),), views)
        answers = draws.noise_free.argmax(axis=1)
        trade = with_uncertainty(Trade(agreement=agreement), manifest, draws, truth)
        found = {name: getattr(trade, name) for name in ("error_auroc", "ece", "accepted")}
        found["accuracy"] = float(np.mean(answers == truth))
        if agreement is None:
            full = answers
        else:
            found["agreement"] = dataclasses.astuple(share(answers == full))
            found["exits"] = shares(draws.views[EXIT])
        figures[str(agreement or "full")] = found
    return figures


def novelty(folder: Path, bundle: Path, threads: int | None) -> dict:
    """This adds novelty to the bundle."""
    fit_novelty(folder / "train.csv", bundle, holdout=folder / "validation.csv", threads=threads)
    manifest, figures = open_bundle(bundle).manifest, {}
    files = folder / "test.csv", folder.with_name("clinc150_oos") / "test.csv"
    texts = [read_given(each, manifest, None, labelled=False).inputs for each in files]
    is_novel = np.repeat([False, True], [len(each) for each in texts])
    for name, early_exit in (("full", False), ("early_exit", True)):
        model = edgeuq.load(bundle, threads=threads, early_exit=early_exit)
        scores = model.score([*texts[0], *texts[1]], max_novelty=0.99)
        figures[name] = {
            "auroc": auroc(scores.novelty, is_novel),
            "familiar_deferred": float(scores.defer[~is_novel].mean()),
        }
    figures[name]["familiar_exits"] = shares(scores.exit[~is_novel])
    figures[name]["novel_exits"] = shares(scores.exit[is_novel])
    return figures


def packed(folder: Path, bundle: Path, threads: int | None) -> dict:
    """The packed graph against `score`, on 200 rows: half one at a time, and half in batches."""
    model = edgeuq.load(bundle, threads=threads, early_exit=True)
    texts = read_given(folder / "test.csv", open_bundle(bundle).manifest, None).inputs
    texts = [texts[at] for at in np.random.default_rng(0).permutation(len(texts))[:200]]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    with tempfile.TemporaryDirectory() as scratch:
        written = pack(Path(scratch, "model.onnx"), bundle, early_exit=True)
        session = onnxruntime.InferenceSession(written.path, options, ["CPUExecutionProvider"])
    prepared = model._engine.prepare(texts)
    batches = [*np.arange(100)[:, None], *np.arange(100, 200).reshape(-1, 10)]
    found = [session.run(["probabilities", "exit"], prepared.feed(rows)) for rows in batches]
    probabilities, exits = (np.concatenate(each) for each in zip(*found, strict=True))
    scores = model.score(texts)
    return {
        "largest_difference": float(np.abs(probabilities - scores.probabilities).max()),
        "other_exits": int(np.count_nonzero(exits != scores.exit)),
        "megabytes": written.size / 1e6,
    }


def shuffled(folder: Path, bundle: Path, threads: int | None) -> dict:
    """Whether the test rows are like the held-out ones: the student's threshold is set anew, on
    2,000 random draws from both files."""
    manifest, files = open_bundle(bundle).manifest, (folder / "validation.csv", folder / "test.csv")
    held, test = (read_given(each, manifest, None).inputs for each in files)
    full = edgeuq.load(bundle, threads=threads).score([*held, *test]).prediction
    model = edgeuq.load(bundle, threads=threads, early_exit=True)
    plan = model._engine.plan
    model._engine.plan = dataclasses.replace(plan, threshold=0.0)
    student = model.score([*held, *test])
    margins = np.diff(np.sort(student.samples[:, 0])[:, -2:])[:, 0]
    differs, count = student.prediction != full, len(held)
    allowed = max(
        each for each in range(count) if Tally.of_rows(each, count).shows(1 - plan.agreement)
    )

    def agreements(order: np.ndarray) -> tuple[float, float]:
        """On the rows that were not drawn, and on all."""
        threshold = np.sort(margins[order[:count]][differs[order[:count]]])[::-1][allowed]
        agrees = ~differs | (margins <= threshold)
        return agrees[order[count:]].mean(), agrees.mean()

    rng, as_filed = np.random.default_rng(0), agreements(np.arange(len(full)))[0]
    rest, every = np.transpose([agreements(rng.permutation(len(full))) for _ in range(2000)])
    return {
        "mean_agreement": rest.mean(),
        "promise_broken": np.mean(every < plan.agreement),
        "as_low_as_the_test_file": np.mean(rest <= as_filed),
    }


def main() -> None:
    steps = {"fit": fit, "judge": judge, "novelty": novelty, "pack": packed, "shuffle": shuffled}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("step", choices=steps)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("task", help="the data set that the model knows, such as sst2")
    parser.add_argument("bundle", type=Path, help="`fit` puts a copy beside it for each agreement")
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    figures = steps[given.step](given.data / given.task, given.bundle, given.threads)
    record(given.bundle, given.step, figures)


if __name__ == "__main__":
    main()
