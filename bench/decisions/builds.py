"""How often `edgeuq.build` breaks its limit, when it chooses among variants on the same rows.

    python bench/decisions/builds.py

A small network is built again and again, each time with new labelled rows. Its exports do not
depend on those, so each is made once. A stand-in for the clock makes every smaller variant faster,
so that the riskiest that seems affordable is chosen.
"""

import argparse
import shutil
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from sklearn.datasets import make_classification
from torch import nn

import edgeuq
from edgeuq.building import pipeline, search, verdict, workshop

MAX_ERROR, TRAINING_ROWS, LABELLED_ROWS = 0.05, 2000, 900


def trained(rows, truth):
    torch.manual_seed(0)
    layers = [nn.Linear(12, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 32)]
    model = nn.Sequential(*layers, nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 3))
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(80):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(torch.tensor(rows)), torch.tensor(truth)).backward()
        optimiser.step()
    return model.eval()


def as_if_large(folder):
    export = workshop.export

    def once(source, output, force=False, **options):
        kept = folder / f"{options.get('precision')}-{options.get('shrink')}"
        if not kept.exists():
            export(source, kept, **options)
        shutil.copytree(kept, output, dirs_exist_ok=True)

    def milliseconds(plans, sample):
        manifests = [plan.bundle.manifest for plan in plans]
        return [0.5 ** ((m.precision == "int8") + ("shrink" in m.checks)) for m in manifests]

    workshop.export, search._row_milliseconds = once, milliseconds
    search._LEAST_MS_FOR_INT8 = search._LEAST_MS_TO_TRAIN = 0
    # These take most of the time, and have no say in what is stored.
    pipeline._report = verdict.LimitTests.check_original = lambda *arguments: None
    verdict.LimitTests.describe = lambda tests, each, chosen, final: SimpleNamespace(
        name=each.recipe.name, method=each.method, is_chosen=each is chosen
    )


def main(folder, builds):
    shape = {"n_informative": 8, "n_classes": 3, "flip_y": 0.02, "random_state": 0}
    rows, truth = make_classification(TRAINING_ROWS + 100_000, 12, **shape)
    (train, rows), (taught, truth) = (
        np.split(each, [TRAINING_ROWS]) for each in (rows.astype(np.float32), truth)
    )
    model, rng = trained(train, taught), np.random.default_rng(0)
    as_if_large(folder)
    chosen, tried, errors, accepted = Counter(), [], [], []
    for _ in range(builds):
        at = rng.choice(len(rows), LABELLED_ROWS, replace=False)
        given = {"train": (train, taught), "labelled": (rows[at], truth[at]), "device": "cpu"}
        try:
            result = edgeuq.build(
                model, folder / "m.edgeuq", force=True, max_error=MAX_ERROR, **given
            )
        except edgeuq.OptionError:
            chosen["refused"] += 1
            continue
        chosen.update(f"{each.name}, {each.method}" for each in result.variants if each.is_chosen)
        scores = edgeuq.load(result.path).score(rows)
        errors.append((scores.prediction.astype(int) != truth)[~scores.defer].mean())
        accepted.append(1 - scores.defer.mean())
        tried.append(len(result.variants))
    print(f"Each build tried {min(tried)} to {max(tried)} variants. It kept: {dict(chosen)}")
    print(
        f"{np.sum(np.array(errors) > MAX_ERROR)} of {builds} broke the limit. On average "
        f"{np.mean(accepted):.1%} of rows are accepted, with {np.mean(errors):.2%} wrong."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--builds", type=int, default=200)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().builds)
