"""Shrunk models against their originals and the int8 peers: speed, accuracy and decisions.

    python bench/peers/shrunk.py DATA sst2 clinc150 digits-3 digits-8 resnet-50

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
from workloads import OURS, OURS_INT8, _ours, text_contenders, text_workload

import edgeuq
from edgeuq.bench import evaluate
from edgeuq.bench.machine import describe_machine
from edgeuq.bundle import open_bundle
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_exits, fit_novelty
from edgeuq.runtime.inputs import read_given, read_truth

sys.path.append(str(HERE.parent))

SHRUNK, EXITS = "edgeuq int8, a smaller model", "edgeuq int8, early exit"
# The digits' network comes at two widths. At 1, its spectrum would be half of the arithmetic.
FACTORS = {"sst2": [6], "clinc150": [6], "digits-3": [5], "digits-8": [6], "resnet-50": [1.5, 2]}
TIMED_ROWS, ROWS_A_TURN, FILE_ROWS, NOVELTY_ROWS, EXIT_ROWS = 240, 4, 2000, 2000, 4000
DIGITS_EPOCHS = 10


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

    width = int(name.removeprefix("digits-"))
    if not (clips := work / "clips").exists():
        with tarfile.open(data / "spoken_digits/clips.tar.gz") as archive:
            archive.extractall(clips, filter="data")

    def trained():
        if not (weights := work / f"{name}.pt").exists():
            model = spoken_digits.train(clips / "train", width, DIGITS_EPOCHS)
            torch.save(model.state_dict(), weights)
        (model := spoken_digits.network(width)).load_state_dict(torch.load(weights))
        return model

    files = {split: clips / split for split in ("train", "validation", "test")}
    options = {"preprocess": {"sample_rate": spoken_digits.RATE, "seconds": 1}}
    return trained, files | {"novel": clips / "new_speaker"}, options


def picture_model(work, data, name):
    from PIL import Image, ImageFilter

    photos = preparation.prepare_pictures(work, data / "imagenet_samples/photos.tar")
    if not (blurred := work / "blurred").exists():
        blurred.mkdir()
        for number, path in enumerate(sorted(photos.glob("test/*/*"))):
            Image.open(path).filter(ImageFilter.GaussianBlur(2)).save(blurred / f"{number}.png")
    files = {split: photos / split for split in ("train", "validation", "test")}
    return lambda: preparation.PICTURE_MODEL, files | {"novel": blurred}, {}


def some_of(rows, count):
    some = rows.take(np.random.default_rng(0).permutation(len(rows))[:count])
    return some.inputs, some.labels


def with_novelty(bundle, files, exits=False):
    """A copy, so that what is timed has none. None where the model can have no exits."""
    if not (copy := bundle.with_suffix(".exits" if exits else ".novelty")).exists():
        train = read_given(files["train"], open_bundle(bundle).manifest, None)
        shutil.rmtree(partial := copy.with_suffix(".partial"), ignore_errors=True)
        shutil.copytree(bundle, partial)
        try:
            if exits:
                fit_exits(some_of(train, EXIT_ROWS), partial, holdout=files["validation"])
        except edgeuq.EdgeuqError as error:
            print(error, file=sys.stderr)
            return None
        fit_novelty(some_of(train, NOVELTY_ROWS), partial, holdout=files["validation"])
        method = "mc" if "mc" in open_bundle(bundle).manifest.heads else "softmax"
        calibrate(files["validation"], partial, method=method, early_exit=exits)
        partial.rename(copy)
    return copy


def decisions(bundle, files):
    manifest = open_bundle(bundle).manifest
    model = edgeuq.load(bundle, early_exit=manifest.early_exit is not None)
    test, method = read_given(files["test"], manifest, None), model.methods[-1]
    scores, accepted = model.score(test.inputs, method=method), None
    with suppress(edgeuq.OptionError):  # the calibration rows cannot show that limit
        accepted = ~model.score(test.inputs, method=method, max_error=0.05).defer
    is_wrong = scores.prediction != np.array(model.labels)[read_truth(test, manifest)]
    unlike = read_given(files["novel"], manifest, None, labelled=False).inputs
    novel = model.score(unlike, method=method).novelty
    errors = evaluate(scores, test.labels).measures["least_confidence"].metrics
    return {
        "accuracy": 1 - is_wrong.mean(),
        "error_auroc": errors["error_auroc"].value if "error_auroc" in errors else None,
        "accepted": None if accepted is None else accepted.mean(),
        "accepted_error": None if accepted is None else is_wrong[accepted].mean(),
        "novelty_auroc": (1 + np.sign(novel[:, None] - scores.novelty).mean()) / 2,
    }


def compare(work, data, name, threads, prepare_only):
    kind = {"digits": digits_model, "resnet": picture_model}.get(name.split("-")[0], text_model)
    source, files, options = kind(work, data, name)
    smaller = {
        f"{SHRUNK}, N = {n}": exported(
            work, f"{name}-by-{n}", source, files["train"], shrink=n, **options
        )
        for n in FACTORS[name]
    }
    original = exported(work, f"{name}-int8", source, files["train"], **options)
    bundles = {OURS_INT8: original} | smaller
    fitted = {title: with_novelty(bundle, files) for title, bundle in bundles.items()}
    fitted[EXITS] = with_novelty(original, files, exits=True)
    if prepare_only:
        return None
    manifest = open_bundle(original).manifest
    sampling = {} if "mc" in manifest.heads else {"k": 0}
    contenders = [_ours(work, title, each.stem, sampling) for title, each in bundles.items()]
    if kind is text_model:
        preparation.prepare_text(work, name, source(), files["train"])
        forms = text_contenders(work, name, [256, 768])
        contenders += [c for c in forms if "int8" in c.name and not c.name.startswith(OURS)]
    test = read_given(files["test"], manifest, None)
    test = test.take(np.array(random.Random(0).sample(range(len(test)), min(len(test), FILE_ROWS))))
    workload = text_workload(list(map(str, test.inputs)), contenders, TIMED_ROWS, ROWS_A_TURN, 40)
    return {
        "processor": describe_machine().processor,
        "instructions": instructions(),
        "rows": len(test),
        "exports": {
            title: {
                "seconds": int(each.with_suffix(".seconds").read_text()),
                "checks": open_bundle(each).manifest.checks,
            }
            for title, each in smaller.items()
        },
        "megabytes": {
            title: sum(file.stat().st_size for file in each.iterdir()) / 1e6
            for title, each in bundles.items()
        },
        "contenders": measure(replace(workload, truth=read_truth(test, manifest)), threads, 1),
        "decisions": {title: decisions(each, files) for title, each in fitted.items() if each},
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
        print(f"\n{name}: p50 ms, p95 ms, rows/s, accuracy")
        for title, own in found["contenders"].items():
            times, rate = own["row_ms"], found["rows"] / own["file_seconds"][0]
            row = f"{times['p50']:6.2f} {times['p95']:6.2f}"
            print(f"{title:40} {row} {rate:7.0f} {own['accuracy']:.2%}")
        for title, own in found["decisions"].items():
            print(f"{title:40}", ", ".join(f"{k} {v:.4g}" for k, v in own.items() if v is not None))


if __name__ == "__main__":
    main()
