"""The text half of the study, for one data set and one model. Finished steps are not repeated."""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import text_methods as methods
from steps import kept, write_whole
from text_cnn import train_cnn
from text_data import Split, read_split
from text_latency import measure_latency
from text_methods import Rows, bundle

import edgeuq
from edgeuq.calibration import calibrate
from edgeuq.export import export
from edgeuq.fit import fit_head, fit_novelty


@dataclass(frozen=True)
class Caps:
    cnn_rows: int | None = None
    cnn_epochs: int = 12
    transformer_rows: int = 2500
    transformer_tokens: int = 96
    transformer_epochs: int = 2
    validation_rows: int = 1200
    test_rows: int = 2000
    all_layer_rows: int = 200
    sweep_rows: int = 500
    timed_rows: int = 60
    ks: tuple[int, ...] = (1, 2, 5, 10, 20, 50, 100, 200, 1000)


SMOKE = Caps(
    cnn_rows=100,
    cnn_epochs=1,
    transformer_rows=64,
    transformer_epochs=1,
    validation_rows=100,
    test_rows=100,
    all_layer_rows=20,
    timed_rows=5,
    ks=(1, 5),
)


def study_pair(
    data: Path, name: str, transformer: str | None, folder: Path, caps: Caps, timed: bool
) -> dict:
    """With no `transformer`, the model is the CNN, whose one dropout is already all its layers'."""
    folder.mkdir(parents=True, exist_ok=True)
    sizes = {
        "train": caps.transformer_rows if transformer else caps.cnn_rows,
        "validation": caps.validation_rows,
        "test": caps.test_rows,
    }
    splits = {split: read_split(data, name, split).sample(rows) for split, rows in sizes.items()}
    found = {"rows": {split: len(each.texts) for split, each in splits.items()}}

    def step(title: str, work: Callable[[], object]) -> None:
        path = folder / f"{title}.json"
        if not path.exists():
            print(f"{folder.name}: {title}", file=sys.stderr, flush=True)
        if result := kept(path, work):
            found[title] = result

    if transformer:
        step("training", lambda: _fine_tune(splits["train"], transformer, folder, caps))
        step("export", lambda: _export_transformer(folder))
    else:
        step("training", lambda: _train_and_export_cnn(data, splits, folder, caps))

    train, validation, test = (_encoded(folder, *each) for each in splits.items())
    step("fitting", lambda: _fit(folder, train, validation))
    step("measures", lambda: methods.judge_measures(folder, validation))
    step("calibrators", lambda: methods.judge_calibrators(folder, validation))
    step("rates", lambda: methods.sweep_rate(folder, validation))
    step("ks", lambda: methods.sweep_k(folder, validation[: caps.sweep_rows], caps.ks))
    step("test", lambda: methods.judge_methods(folder, test))
    texts = splits["test"].texts
    if transformer:
        few = slice(caps.all_layer_rows)
        step("all_layers", lambda: methods.judge_all_layers(folder, texts[few], test[few]))
    if timed:
        step("latency", lambda: measure_latency(folder, texts[: caps.timed_rows], caps.ks))
    return found


def _fine_tune(train: Split, transformer: str, folder: Path, caps: Caps) -> dict:
    train.write(train_file := folder / "train.csv")
    options = {
        "--output": folder / "model",
        "--model": transformer,
        "--epochs": caps.transformer_epochs,
        "--max-tokens": caps.transformer_tokens,
        "--batch-rows": 16,
    }
    script = Path(__file__).parents[1] / "finetune.py"
    flags = [f"{flag}={value}" for flag, value in options.items()]
    before = os.times().children_user
    subprocess.run([sys.executable, script, train_file, *flags], check=True, stdout=sys.stderr)
    return {"model": transformer, "core_seconds": os.times().children_user - before}


def _export_transformer(folder: Path) -> None:
    export(folder / "model", bundle(folder, "plain"), force=True)
    export(folder / "model", bundle(folder, "all"), force=True, sample="all")


def _train_and_export_cnn(data: Path, splits: dict[str, Split], folder: Path, caps: Caps) -> dict:
    before = time.process_time()
    model, described = train_cnn(data, splits["train"], splits["validation"], caps.cnn_epochs)
    spent = time.process_time() - before
    export(model, bundle(folder, "plain"), force=True, **described)
    return {"model": "GloVe CNN", "core_seconds": spent}


def _encoded(folder: Path, name: str, split: Split) -> Rows:
    path = folder / f"{name}.pickle"
    if not path.exists():
        print(f"{folder.name}: encoding {name}", file=sys.stderr, flush=True)
        encoded = edgeuq.load(bundle(folder, "plain")).encode(split.texts)
        write_whole(path, lambda unfinished: unfinished.write_bytes(pickle.dumps(encoded)))
    return Rows(pickle.loads(path.read_bytes()), split.labels)


def _fit(folder: Path, train: Rows, validation: Rows) -> None:
    plain, fitted, tempered = (bundle(folder, name) for name in ("plain", "fitted", "temperature"))
    known, new = (train.encoded, train.labels), (validation.encoded, validation.labels)
    fit_head("laplace", known, plain, holdout=new, output=fitted, force=True)
    fit_head("ensemble", known, fitted, holdout=new)
    fit_novelty(known, fitted, holdout=new)
    calibrate(new, plain, method="softmax", calibrator="temperature", output=tempered, force=True)
