"""What int8 changes in a bundle's uncertainty, and where its time goes.

python bench/int8.py quality DATA/sst2 sst2.edgeuq sst2-int8.edgeuq
python bench/int8.py quality PHOTOS resnet-50.edgeuq resnet-50-int8.edgeuq
python bench/int8.py devices DATA/sst2 sst2-int8.edgeuq
python bench/int8.py profile DATA/sst2 sst2-per-token.edgeuq sst2-int8.edgeuq

Novelty is fitted on train rows. The novel rows are `clinc150_oos` for texts, and test photos that
are slightly blurred, so that the AUROC has room to differ.
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from decisions.unfamiliar import read_split
from PIL import Image, ImageFilter

import edgeuq
from edgeuq.bundle import open_snapshot
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_novelty
from edgeuq.runtime.devices.onnx_runner import Tuning
from edgeuq.runtime.devices.session import Session
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.uncertainty.metrics import auroc

MOST_TRAIN_ROWS, ROWS_ALONE, BLUR_PIXELS = 2000, 100, 2


def quality(data: Path, bundle: Path) -> dict[str, float]:
    train, (rows, labels) = read_split(data, "train")[0], read_split(data, "test")
    if isinstance(rows[0], Path):
        blur = ImageFilter.GaussianBlur(BLUR_PIXELS)
        novel = [Image.open(each).convert("RGB").filter(blur) for each in rows[::2]]
        more_rows, more_labels = read_split(data, "validation")
        rows, labels = rows + more_rows, labels + more_labels
    else:
        novel = read_split(data.with_name("clinc150_oos"), "test")[0]
    train = random.Random(0).sample(train, min(len(train), MOST_TRAIN_ROWS))
    with tempfile.TemporaryDirectory() as folder:
        fit_novelty(train, bundle, output=Path(folder, "fitted.edgeuq"), threads=1)
        model = edgeuq.load(Path(folder, "fitted.edgeuq"), threads=1)
    method = "mc" if "mc" in model.methods else "softmax"
    known, unknown = (model.score(each, method=method) for each in (rows, novel))
    truth = np.array([model.labels[int(each)] if each.isdigit() else each for each in labels])
    is_novel = np.repeat([False, True], [len(rows), len(novel)])
    alone = [model.score([row], method=method).probabilities[0] for row in rows[:ROWS_ALONE]]
    return {
        "accuracy": np.mean(known.prediction == truth),
        "AUROC for errors": auroc(known.least_confidence, known.prediction != truth),
        "AUROC for novelty": auroc(np.append(known.novelty, unknown.novelty), is_novel),
        "alone against in a batch": np.abs(alone - known.probabilities[:ROWS_ALONE]).max(),
    }


def devices(data: Path, bundle: Path) -> dict[str, float]:
    """A limit of 0.05 is calibrated on each device, and the test rows are decided on both."""
    names, (rows, labels), figures = ("cpu", "openvino"), read_split(data, "test"), {}
    for calibrated_on in names:
        with tempfile.TemporaryDirectory() as folder:
            copy, known = Path(folder, "copy.edgeuq"), read_split(data, "validation")
            calibrate(known, bundle, output=copy, max_error=0.05, device=calibrated_on)
            both = [edgeuq.load(copy, device=name).score(rows) for name in names]
        truth = np.array(both[0].labels)[list(map(int, labels))]
        for name, scores in zip(names, both, strict=True):
            title = f"calibrated on {calibrated_on}, scored on {name}"
            figures[f"{title}: accepted"] = 1 - scores.defer.mean()
            figures[f"{title}: wrong"] = (scores.prediction != truth)[~scores.defer].mean()
    first, second = both
    differ = first.defer != second.defer
    threshold = first.uncertainty[~first.defer].max()
    gaps = np.abs(first.probabilities - second.probabilities).max(axis=1)
    return figures | {
        "rows with another `defer`": differ.sum(),
        "their farthest from the threshold": np.abs(first.uncertainty - threshold)[differ].max(
            initial=0
        ),
        "accepted rows with another label": (first.prediction != second.prediction)[
            ~first.defer | ~second.defer
        ].sum(),
        "mean difference in probability": gaps.mean(),
        "largest": gaps.max(),
    }


def profile(data: Path, bundle: Path) -> dict[str, float]:
    """The encoder's microseconds a row, by operator. Profiling itself adds a little to each."""
    engine = open_engine(open_snapshot(bundle), LoadOptions("cpu"))
    ((stage,), rows) = engine.bundle.manifest.encoders[0].stages, read_split(data, "test")[0]
    prepared = engine.prepare(rows[:ROWS_ALONE])
    with tempfile.TemporaryDirectory() as folder:
        session = Session(
            bundle / stage.file, engine.device, tuning=Tuning(profile_to=Path(folder, "profile"))
        )
        for row in range(prepared.count):
            feed = prepared.feed(slice(row, row + 1))
            session.run({name: feed[name] for name in stage.inputs}, stage.outputs)
        events = json.loads(Path(session.runner.native.end_profiling()).read_text())
    spent = Counter()
    for event in events:
        if event["name"].endswith("_kernel_time"):
            spent[event["args"]["op_name"]] += event["dur"] / prepared.count
    return {"all": spent.total(), **dict(spent.most_common(12))}


def main() -> None:
    steps = {"quality": quality, "devices": devices, "profile": profile}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("step", choices=steps)
    parser.add_argument("data", type=Path, help="holds train, validation and test")
    parser.add_argument("bundles", type=Path, nargs="+")
    given = parser.parse_args()
    for bundle in given.bundles:
        print(bundle.name)
        for name, value in steps[given.step](given.data, bundle).items():
            print(f"  {name}: {value:.4g}", flush=True)


if __name__ == "__main__":
    main()
