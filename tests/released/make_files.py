"""Writes the files that later releases must keep opening. Run it once for each format version.

python -m tests.released.make_files tests/released/format-N
"""

import contextlib
import json
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas
import pytest
import soundfile
import torch
from lightgbm import LGBMClassifier
from PIL import Image
from torch import nn

import edgeuq
from edgeuq import scoring
from edgeuq.bench import bench
from edgeuq.calibration import calibrate
from edgeuq.export import export
from edgeuq.fit import fit_exits, fit_head, fit_novelty
from edgeuq.monitor import Monitor, sample
from edgeuq.pack import pack
from tests.audio.sounds import Listener, noisy_tones
from tests.blobs import blobs, leaning_texts, sentences
from tests.decisions.machines import detector, readings
from tests.deployed import label_lists
from tests.export.by_hand import save_graph
from tests.hurrying import hurry, hurry_exits
from tests.models import mlp, save_trained_bert
from tests.multi_label.test_commands import LABELS, save_onnx
from tests.recordings.pump import pump_bundle, recording
from tests.released.cases import watched_results

EXIT_EARLY = {"early_exit": True}


def case(bundle, rows, scoring, loading=None, *, only=None, packed_as=None):
    """`only` names the fields to keep, where other processors would round the rest differently."""
    loading = loading or {}
    scores = edgeuq.load(bundle, device="cpu", **loading).score(rows, **scoring)
    fields = {name: values.tolist() for name, values in scores.fields().items()}
    kept = json.dumps({name: fields[name] for name in only or fields})
    rounded = json.loads(kept, parse_float=lambda text: float(f"{float(text):.7g}"))
    stored = {"bundle": bundle, "load": loading, "score": scoring, "rows": rows, "fields": rounded}
    if packed_as:
        pack(packed_as, bundle, **loading, **scoring)
    return stored | ({"file": packed_as} if packed_as else {})


def text_cases(scratch):
    source = save_trained_bert(scratch / "bert", hidden_size=16, intermediate_size=32)
    bundle = export(source, "text.edgeuq").path
    train, holdout, (texts, classes) = (leaning_texts(300, seed) for seed in (1, 2, 3))
    # The least certain fifth of the rows get a wrong label, so that such rows are deferred.
    doubt = edgeuq.load(bundle).score(texts).uncertainty
    new = texts, (classes + (doubt > np.quantile(doubt, 0.8))) % 3
    odd = sentences([2, 30] * 30, seed=4)
    for method in ("ensemble", "laplace", "bbb"):
        fit_head(method, train, bundle, **{"members": 2} if method == "ensemble" else {})
    fit_head("prior", train, bundle, ood=odd)
    fit_novelty(train, bundle)
    fit_exits(train, bundle, holdout=holdout, agreement=0.95)
    calibrate(new, bundle)
    calibrate(new, bundle, method="mc", k=5, seed=1, dropout_rate=0.3, sets="aps", per_class=True)
    calibrate(new, bundle, early_exit=True)
    test = leaning_texts(100, 5)
    bench(test, bundle, ood=sentences([3] * 30), method="mc", output="text-results.json")

    candidates = leaning_texts(100, 6)[0]
    surest_first = edgeuq.load(bundle).score(candidates).uncertainty.argsort()
    rows = [candidates[at] for at in surest_first[[0, 40, 70, 90, 97, 99]]]
    rows.append(candidates[edgeuq.load(bundle, early_exit=True).score(candidates).exit.argmax()])
    rows += ["unheard of", "", ["a fine film", "dull"]]
    decisions = {"coverage": 0.9, "max_error": 0.2}
    for method in edgeuq.load(bundle).methods:
        yield case("text.edgeuq", rows, {"method": method, **decisions})
    for method in ("softmax", "mc"):
        yield case("text.edgeuq", rows, {"method": method, **decisions}, EXIT_EARLY)
    other = {"method": "mc", "k": 5, "seed": 1, "dropout_rate": 0.3}
    yield case("text.edgeuq", rows, other | {"coverage": 0.8, "keep_top": True})
    yield case("text.edgeuq", rows, {"method": "mc", "k": 3, "raw": True, "measure": "hybrid"})
    limits = {"method": "mc", "max_novelty": 0.95, **decisions}
    yield case("text.edgeuq", [*rows[:-2], "long " * 30], limits, EXIT_EARLY, packed_as="text.onnx")

    source = save_trained_bert(scratch / "wider")  # int8 leaves the narrow one's layers alone
    (example := scratch / "rows.txt").write_text("\n".join(train[0][:96]))
    export(source, name := "text-int8.edgeuq", precision="int8", example=example)
    fit_novelty(train, name)
    fit_exits(train, name, holdout=holdout, agreement=0.95)
    calibrate(new, name, method="mc")
    calibrate(new, name, method="mc", early_exit=True)
    # Rows that lie far from every threshold, which another processor's rounding cannot move.
    scores = edgeuq.load(name, early_exit=True).score(candidates, method="mc")
    familiar = [at for at in scores.uncertainty.argsort() if scores.novelty[at] < 0.7]
    rows = [*(candidates[at] for at in familiar[:12:3]), "xyzzy " * 40, "a long " * 25]
    yield case(name, rows[:4], {"method": "mc"}, only=["prediction", "probabilities"])
    only = ["prediction", "probabilities", "exit", "defer", "defer_reason"]
    yield case(name, rows, limits, EXIT_EARLY, only=only, packed_as="text-int8.onnx")


def number_cases(scratch):
    def table(seed):
        rows = blobs(200, seed)[0]
        return rows, 50 + 4 * rows[:, 0] + np.random.default_rng(seed + 9).normal(size=200)

    scaling = {"features": list("abcd"), "mean": 0.5, "std": 2, "target_mean": 50, "target_std": 4}
    members = [mlp(outputs=1, width=width).eval() for width in (8, 6)]
    bundle = export(members, "numbers.edgeuq", output_kind="value", preprocess=scaling).path
    for method in ("laplace", "bbb", "gaussian", "quantile"):
        fit_head(method, table(1), bundle)
    fit_novelty(table(1), bundle)
    calibrate(table(2), bundle)
    bench(table(3), bundle, method="quantile", output="numbers-results.json")
    for method in edgeuq.load(bundle).methods:
        yield case("numbers.edgeuq", table(4)[0][:4].tolist(), {"method": method, "coverage": 0.9})


def detector_cases(scratch):
    named = {"labels": ["ok", "fault"], "preprocess": {"features": list("pqrs")}}
    export(detector(scratch / "detector.onnx"), name := "detector.edgeuq", **named)
    fit_novelty(readings(300, 1), name, holdout=readings(200, 2)[0])
    calibrate(readings(1000, 3), name, calibrator="bias")
    limits = {"max_miss": {"fault": 0.1}, "max_novelty": 0.99}
    rows = [*readings(6, 4)[0].tolist(), [0.9, 0.8, 0, 0], [2, 2, 0, 0], [0, 0, 9, -9]]
    yield case(name, rows, limits, packed_as="detector.onnx")
    yield case(name, rows, {"method": "mc", "coverage": 0.9, "measure": "hybrid"})

    files = {"state": "detector-state.json", "output": "detector-summary.json"}
    monitor = Monitor(name, **files, **limits)
    assert monitor.update(watched_results(name, limits)[:600])
    monitor.save()


def multi_label_cases(scratch):
    named = {"labels": LABELS, "preprocess": {"features": list("pqrs")}}
    export(save_onnx(scratch / "faults.onnx", ("Sigmoid",)), name := "faults.edgeuq", **named)
    calibrate(label_lists(400, 1), name)
    bench(label_lists(100, 2), name, method="softmax", output="faults-results.json")
    for method in ("softmax", "mc"):
        yield case(name, label_lists(5, 3)[0].tolist(), {"method": method, "coverage": 0.9})


def image_cases(scratch):
    pixels = np.random.default_rng(0).integers(256, size=(65, 12, 15, 4), dtype=np.uint8)
    Image.fromarray(pixels[0]).save("image.png")
    (photos := scratch / "photos").mkdir()
    for number, each in enumerate(pixels[1:]):
        Image.fromarray(each).save(photos / f"{number}.png")
    settings = {"resize": 10, "size": 8, "mean": [0.4, 0.5, 0.6], "std": 0.3}
    settings |= {"colours": "bgr", "transparency": "black", "upright": False}
    for precision in ("int8", "fp16"):
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten()]
        model = nn.Sequential(*layers, nn.Dropout(0.3), nn.Linear(128, 2)).eval()
        name = f"image-{precision}.edgeuq"
        export(model, name, preprocess=settings, precision=precision, example=photos)
        yield case(name, ["image.png"], {"method": "mc"}, only=["probabilities"])

    text = """g (uint8[n, 8, 8, 3] x) => (float[n, 2] y) {
        wide = Cast<to = 1>(x)  small = Div(wide, most)  flat = Flatten(small)
        y = MatMul(flat, w) }"""
    source = save_graph(scratch / "bytes.onnx", text, most=np.float32(255), w=(192, 2))
    export(source, name := "image-bytes.edgeuq", preprocess={"resize": 9, "size": 8})
    yield case(name, ["image.png"], {})


def audio_cases(scratch):
    soundfile.write("clip.wav", noisy_tones([1500], 8000)[0], 8000)
    settings = {"sample_rate": 8000, "seconds": 0.25}
    export(Listener(size=40, window=40, hop=20).eval(), name := "audio.edgeuq", preprocess=settings)
    yield case(name, ["clip.wav"], {"method": "mc"})


def table_cases(scratch):
    """Trees on categories and gaps, with a policy, and all that a deployment leaves behind."""
    rng = np.random.default_rng(0)
    rows = pandas.DataFrame(
        {"load": rng.normal(size=1500).round(3), "kind": rng.choice(["fan", "pump"], 1500)}
    )
    truth = np.where(
        rows["load"] + (rows["kind"] == "fan") + rng.logistic(size=1500) / 3 > 1, "fails", "sound"
    )
    rows = rows.astype({"kind": "category"}).assign(load=rows["load"].where(rows.index % 20 > 0))
    model = LGBMClassifier(n_estimators=8, num_leaves=4, verbose=-1).fit(rows[:500], truth[:500])
    known, limits = (rows[500:1100], truth[500:1100]), {"max_error": 0.1, "max_novelty": 0.98}
    name = "table.edgeuq"
    edgeuq.build(
        model,
        scratch / name,
        train=rows[:500],
        labelled=known,
        groups=np.arange(600) // 2,
        **limits,
    )
    shutil.copytree(scratch / name, name)
    records = [
        {"load": load, "kind": kind} for load in (-1, 0.9, None, 40) for kind in ("pump", "mill")
    ]
    yield case(name, records, {})

    rows[1100:].to_csv(scratch / "rows.csv", index=False)
    reading, log, sheet = (
        edgeuq.ReadOptions(keep=("load", "kind")),
        "table-log.jsonl",
        "table-sheet.csv",
    )
    scoring.score(
        scratch / "rows.csv", name, output=scratch / "results.csv", log=log, reading=reading
    )
    sample(log, sheet, n=150, seed=0)
    drawn = pandas.read_csv(sheet)
    drawn.assign(label=[truth[1099 + int(each.split("-")[1])] for each in drawn["id"]]).to_csv(
        sheet, index=False
    )
    monitor = Monitor(name, state="table-state.json", output="table-summary.json")
    list(monitor.follow(log))
    monitor.measure(log, sheet)
    monitor.save()
    state = Path("table-state.json")  # its bookmark would name this machine's folder
    state.write_text(state.read_text().replace(str(Path(log).resolve()), log))
    calibrate(known, name, output=scratch / "looser.edgeuq", max_error=0.15)
    bench(
        (rows[1100:], truth[1100:]), [name, scratch / "looser.edgeuq"], output="table-results.json"
    )


def target_cases(scratch):
    rows, members = blobs(400, 1)[0], [mlp(outputs=2, width=width).eval() for width in (8, 6)]
    export(members, name := "targets.edgeuq", output_kind="value", labels=["heat", "wear"])
    scores = edgeuq.load(name).score(rows, method="ensemble")
    truth = scores.prediction + scores.std * np.random.default_rng(0).normal(size=(400, 2))
    calibrate((rows, truth), name, method="ensemble")
    wide = edgeuq.load(name).score(rows, method="ensemble", coverage=0.9)
    widest = {"heat": round(float(np.median((wide.upper - wide.lower)[:, 0])), 2)}
    calibrate((rows, truth), name, method="ensemble", coverage=0.9, max_width=widest)
    yield case(name, blobs(8, 2)[0].tolist(), {})


def recording_cases(scratch):
    shutil.copytree(pump_bundle(scratch), name := "pump.edgeuq")
    (folder := scratch / "recordings").mkdir()
    for seed in range(12):
        recording(seed).to_csv(folder / f"{seed}.csv", index=False)
    calibrate(folder, name, reading=edgeuq.ReadOptions(hop=3), max_miss={"fault": 0.25})
    bench(folder, name, output="pump-results.json")
    recording(20).to_csv("pump.csv", index=False)
    scoring.score("pump.csv", name, output="pump-events.jsonl", events=True)
    yield case(
        name, recording(21)[["flow", "heat"]][196:212].to_numpy().reshape(2, 8, 2).tolist(), {}
    )


def shrunk_cases(scratch):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)]
    np.save(example := scratch / "example.npy", blobs(200, 1)[0])
    export(nn.Sequential(*layers), name := "shrunk.edgeuq", example=example, shrink=2)
    yield case(name, blobs(4, 2)[0].tolist(), {})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    hurry(patch := pytest.MonkeyPatch())
    hurry_exits(patch)
    (target := Path(sys.argv[1])).mkdir()
    kinds = (detector_cases, multi_label_cases, image_cases, audio_cases, number_cases, text_cases)
    kinds += (table_cases, target_cases, recording_cases, shrunk_cases)
    with contextlib.chdir(target), tempfile.TemporaryDirectory() as scratch:
        lines = (json.dumps(each) for cases in kinds for each in cases(Path(scratch)))
        Path("expected.jsonl").write_text("\n".join(lines) + "\n")
