"""`edgeuq build` on five real data sets: its time, and what its bundle does on the test rows.

    python bench/builds.py DATA [--only sst2 adult spoken_digits goemotions concrete]

Trained models and bundles are kept in --work, where bench/peers/run.py finds that of sst2.
"""

import argparse
import json
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from edgeuq.bundle import open_bundle
from edgeuq.runtime.inputs import read_given, read_truth

HERE = Path(__file__).parent


def files(folder):
    return [next(folder.glob(f"{split}*")) for split in ("train.", "validation.", "test.")]


def sst2(data, work):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return [model, "--max-error", "0.05"], files(data / "sst2")


def adult(data, work):
    splits = files(data / "adult")
    if not (model := work / "adult.joblib").exists():
        import joblib
        import lightgbm

        rows = pd.read_csv(splits[0])
        labels = rows.pop("label")
        rows = rows.astype({name: "category" for name in rows if rows[name].dtype.kind not in "if"})
        joblib.dump(lightgbm.LGBMClassifier(verbose=-1).fit(rows, labels), model)
    return [model, "--trust-pickle", "--max-error", "0.05"], splits


def spoken_digits(data, work):
    if not (clips := work / "clips").exists():
        with tarfile.open(data / "spoken_digits/clips.tar.gz") as archive:
            archive.extractall(clips, filter="data")
    if not (model := work / "digits.pt").exists():
        import torch
        from spoken_digits import train

        torch.save(train(clips / "train").state_dict(), model)
    (settings := work / "digits.json").write_text('{"sample_rate": 8000, "seconds": 1}')
    source = [model, "--code", HERE / "spoken_digits.py", "--model", "network"]
    flags = [*source, "--preprocess", settings, "--max-error", "0.1"]  # its groups show no less
    return flags, [clips / split for split in ("train", "validation", "test")]


def goemotions(data, work):
    splits = files(data / "goemotions")
    if not (model := work / "minilm-goemotions").exists():
        training = [splits[0], "-o", model, "--epochs", "1", "--rows", "16000"]
        subprocess.run([sys.executable, HERE / "finetune.py", *training], check=True)
    return [model, "--coverage", "0.9"], splits


def concrete(data, work):
    splits, settings = files(data / "concrete"), work / "concrete.json"
    if not (model := work / "concrete.pt").exists():
        import torch
        from tabular import trained_mlp

        network, scaling = trained_mlp(splits[0], dropout=0.05)
        settings.write_text(json.dumps(scaling))
        torch.save(network, model)
    return [model, "--output-kind", "value", "--preprocess", settings, "--coverage", "0.9"], splits


def on_test_rows(bundle, test):
    """Scored with no flag."""
    command = [sys.executable, "-m", "edgeuq", "score", test, "-b", bundle]
    scores = pd.DataFrame(map(json.loads, subprocess.check_output(command).splitlines()))
    manifest = open_bundle(bundle).manifest
    truth = read_truth(read_given(test, manifest, None, is_foreign=True), manifest)
    if "defer" in scores:
        is_wrong = scores.prediction != np.array(manifest.labels)[truth]
        return {"accepted": 1 - scores.defer.mean(), "wrong": is_wrong[~scores.defer].mean()}
    if "set" in scores:
        sets = np.array([np.isin(manifest.labels, each) for each in scores["set"]])
        held = ((sets & truth).sum(axis=1) / truth.sum(axis=1)).mean()
        return {"covered": held, "labels in a set": sets.sum(axis=1).mean()}
    covered = (scores.lower <= truth) & (truth <= scores.upper)
    return {"covered": covered.mean(), "width": (scores.upper - scores.lower).mean()}


def main():
    cases = {each.__name__: each for each in (sst2, adult, spoken_digits, goemotions, concrete)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--work", type=Path, default=Path("build/peers"))
    parser.add_argument("--prepare-only", action="store_true")
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    for name in given.only:
        flags, (train, labelled, test) = cases[name](given.data, given.work)
        if given.prepare_only:
            continue
        bundle, start = given.work / f"{name}-built.edgeuq", time.perf_counter()
        rows = ["-o", bundle, "--force", "--train", train, "--labelled", labelled]
        subprocess.run([sys.executable, "-m", "edgeuq", "build", *flags, *rows], check=True)
        figures = {"seconds": time.perf_counter() - start} | on_test_rows(bundle, test)
        print(name, *(f"{n} {each:.4g}" for n, each in figures.items()), sep=", ", flush=True)


if __name__ == "__main__":
    main()
