"""Shrunk models against their originals and the int8 peers: speed, accuracy and decisions.

    python bench/peers/shrunk.py DATA sst2 clinc150 spoken_digits

Each step's product is kept in --work, so a second run only measures. Results go to
bench/results/shrunk.json, one model at a time.
"""

import argparse
import json
import os
import random
import shutil
import sys
import tarfile
import time
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import preparation
from processor import instructions
from run import HERE, measure
from workloads import OURS_INT8, _ours, text_contenders, text_workload

import edgeuq
from edgeuq.bench import evaluate
from edgeuq.bench.machine import describe_machine
from edgeuq.bundle import open_bundle
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_novelty
from edgeuq.runtime.inputs import read_given, read_truth

sys.path.append(str(HERE.parent))

SHRUNK = "edgeuq int8, a smaller model"
FACTORS = {"sst2": 5, "clinc150": 5, "spoken_digits": 5}
TIMED_ROWS, ROWS_A_TURN, FILE_ROWS, NOVELTY_ROWS = 240, 4, 2000, 2000
DIGITS_WIDTH, DIGITS_EPOCHS = 3, 10  # at a width of 1, the spectrum is half of the arithmetic


def exported(work, name, source, example, **options):
    from edgeuq.export import export

    if not (bundle := work / f"{name}.edgeuq").exists():
        start = time.perf_counter()
        export(source(), bundle, example=example, precision="int8", **options)
        (work / f"{name}.seconds").write_text(f"{time.perf_counter() - start:.0f}")
    return bundle


def text_model(work, data, name):
    model = preparation.TEXT_MODEL
    if name == "clinc150":
        model = work / "minilm-clinc150"
        command = [
            sys.executable,
            HERE.parent / "finetune.py",
            data / name / "train.csv",
            "-o",
            model,
        ]
        preparation._make(model, command)
    files = {split: data / name / f"{split}.csv" for split in ("train", "validation", "test")}
    return lambda: model, files | {"novel": data / "clinc150_oos/test.csv"}, {}


def digits_model(work, data, name):
    import spoken_digits
    import torch

    if not (clips := work / "clips").exists():
        with tarfile.open(data / name / "clips.tar.gz") as archive:
            archive.extractall(clips, filter="data")

    def trained():
        if not (weights := work / "digits.pt").exists():
            model = spoken_digits.train(clips / "train", DIGITS_WIDTH, DIGITS_EPOCHS)
            torch.save(model.state_dict(), weights)
        (model := spoken_digits.network(DIGITS_WIDTH)).load_state_dict(torch.load(weights))
        return model

    files = {split: clips / split for split in ("train", "validation", "test")}
    options = {"preprocess": {"sample_rate": spoken_digits.RATE, "seconds": 1}}
    return trained, files | {"novel": clips / "new_speaker"}, options


def decisions(bundle, files, scratch):
    """On a copy, so that what is timed has no novelty."""
    shutil.rmtree(scratch, ignore_errors=True)
    manifest = open_bundle(shutil.copytree(bundle, scratch)).manifest
    train, test = (read_given(files[split], manifest, None) for split in ("train", "test"))
    known = train.take(np.random.default_rng(0).permutation(len(train))[:NOVELTY_ROWS])
    fit_novelty((known.inputs, known.labels), scratch, holdout=files["validation"])
    calibrate(files["validation"], scratch, method="mc")
    model, truth = edgeuq.load(scratch), read_truth(test, manifest)
    scores, accepted = model.score(test.inputs, method="mc"), None
    with suppress(edgeuq.OptionError):  # the calibration rows cannot show that limit
        accepted = ~model.score(test.inputs, method="mc", max_error=0.05).defer
    is_wrong = scores.prediction != np.array(model.labels)[truth]
    novel = model.score(read_given(files["novel"], manifest, None, labelled=False).inputs).novelty
    errors = evaluate(scores, test.labels).measures["least_confidence"].metrics
    return {
        "accuracy": 1 - is_wrong.mean(),
        "error_auroc": errors["error_auroc"].value if "error_auroc" in errors else None,
        "accepted": None if accepted is None else accepted.mean(),
        "accepted_error": None if accepted is None else is_wrong[accepted].mean(),
        "novelty_auroc": (novel[:, None] > scores.novelty).mean(),
        "megabytes": sum(each.stat().st_size for each in bundle.iterdir()) / 1e6,
    }


def compare(work, data, name, threads, prepare_only):
    is_text = name != "spoken_digits"
    source, files, options = (text_model if is_text else digits_model)(work, data, name)
    smaller = exported(
        work, f"{name}-shrunk", source, files["train"], shrink=FACTORS[name], **options
    )
    if prepare_only:
        return None
    original = exported(work, f"{name}-int8", source, files["train"], **options)
    contenders = [_ours(work, OURS_INT8, f"{name}-int8")]
    if is_text:
        preparation.prepare_text(work, name, source(), files["train"])
        contenders = [
            each for each in text_contenders(work, name, [256, 768]) if "int8" in each.name
        ]
    contenders.append(_ours(work, SHRUNK, f"{name}-shrunk"))
    test = read_given(files["test"], manifest := open_bundle(original).manifest, None)
    test = test.take(np.array(random.Random(0).sample(range(len(test)), min(len(test), FILE_ROWS))))
    workload = text_workload(list(map(str, test.inputs)), contenders, TIMED_ROWS, ROWS_A_TURN, 40)
    return {
        "processor": describe_machine().processor,
        "instructions": instructions(),
        "rows": len(test),
        "export_seconds": int((work / f"{name}-shrunk.seconds").read_text()),
        "checks": open_bundle(smaller).manifest.checks,
        "contenders": measure(replace(workload, truth=read_truth(test, manifest)), threads, 1),
        "decisions": {
            title: decisions(bundle, files, work / "scratch.edgeuq")
            for title, bundle in ((OURS_INT8, original), (SHRUNK, smaller))
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="+", choices=FACTORS)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--work", type=Path, default=Path("build/peers"))
    parser.add_argument("--output", type=Path, default=HERE.parent / "results/shrunk.json")
    parser.add_argument("--prepare-only", action="store_true")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    preparation.set_environment(given.threads)
    if not given.prepare_only:
        preparation.install_peers(given.work.resolve())
    stored = json.loads(given.output.read_text()) if given.output.exists() else {}
    for name in given.models:
        found = compare(given.work.resolve(), given.data, name, given.threads, given.prepare_only)
        if found is None:
            continue
        given.output.write_text(json.dumps(stored := stored | {name: found}, indent=1) + "\n")
        print(f"\n{name}, shrunk in {found['export_seconds']} s: p50 ms, p95 ms, rows/s, accuracy")
        for title, own in found["contenders"].items():
            times, rate = own["row_ms"], found["rows"] / own["file_seconds"][0]
            row = f"{times['p50']:6.2f} {times['p95']:6.2f}"
            print(f"{title:40} {row} {rate:7.0f} {own['accuracy']:.2%}")
        for title, own in found["decisions"].items():
            print(f"{title:40}", ", ".join(f"{k} {v:.4g}" for k, v in own.items() if v is not None))


if __name__ == "__main__":
    main()
