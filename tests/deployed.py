"""Tiny bundles as they are deployed, calibrated by this release, with rows like their own."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

import edgeuq
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_novelty
from tests.backports import catch_warnings
from tests.blobs import CENTRES, blobs, leaning_texts
from tests.sharing import shared_folder
from tests.stored_bundles import NUMBERS, TEXT

TEXT_LIMITS = {"max_error": 0.05, "max_miss": {"negative": 0.05}}


@dataclass(frozen=True)
class Deployed:
    bundle: Path
    draw: object  # from a count and a seed to rows and their labels

    def results(self, count, seed, change=None, early_exit=False, **options):
        """As `score --keep label` writes them."""
        rows, labels = self.draw(count, seed)
        model = edgeuq.load(self.bundle, early_exit=early_exit)
        records = model.score(change(rows) if change else rows, **options).records()
        return [{"label": label} | each for each, label in zip(records, labels, strict=True)]


def classes(count, seed):
    rows, indices = blobs(count, seed)
    return rows, ["abc"[at] for at in indices]


def foreign(rows):
    """Far off in the one feature that says nothing of the class."""
    return np.add(rows, [0, 0, 0, 8])


def label_lists(count, seed):
    from tests.multi_label.test_commands import LABELS, faults

    rows, truth = faults(count, seed)
    return rows, [[name for name, has in zip(LABELS, each, strict=True) if has] for each in truth]


def numbers(count, seed):
    rows = blobs(count, seed)[0]
    return rows, (50 + 4 * rows[:, 0] + np.random.default_rng(seed + 9).normal(size=count)).tolist()


def texts(count, seed):
    rows = leaning_texts(count, seed)[0]
    return rows, edgeuq.load(TEXT).score(rows).prediction.tolist()


def export_classes(folder):
    """The best classifier of the blobs, but twice as sure as it should be."""
    from tests.export.by_hand import save_graph
    from tests.models import quiet_export

    sides = np.tile(np.hstack([np.eye(4), -np.eye(4)]), 8).astype(np.float32)
    source = save_graph(
        folder / "classes.onnx",
        """g (float[n, 4] x) => (float[n, 3] y) {
            wide = MatMul(x, first)  on = Relu(wide)  kept = Dropout(on, rate)
            y = Gemm(kept, last, bias) }""",
        first=sides,
        rate=np.float32(0.1),
        last=(sides.T @ CENTRES.T / 4).astype(np.float32),
        bias=np.zeros(3, np.float32),
    )
    settings = {"labels": list("abc"), "preprocess": {"features": list("pqrs")}}
    return quiet_export(source, folder / "classes.edgeuq", **settings).path


def _make(name, folder):
    if name == "classes":
        fit_novelty(classes(1000, 1)[0], bundle := export_classes(folder))
        calibrate(classes(2000, 2), bundle)
    elif name == "faults":
        from tests.multi_label.test_commands import export_faults

        calibrate(label_lists(2000, 2), export_faults(folder, output_kind="multi-label").path)
    elif name == "numbers":
        bundle = shutil.copytree(NUMBERS, folder / "numbers.edgeuq")
        calibrate(numbers(1000, 20), bundle, method=["softmax", "gaussian", "quantile"], force=True)
    else:
        bundle = shutil.copytree(TEXT, folder / "text.edgeuq")
        for early_exit in (False, True):
            calibrate(texts(400, 20), bundle, method=["softmax", "mc"], early_exit=early_exit)


def deploy(name, tmp_path_factory):
    """Once for all workers. Copy it before changing it."""
    folder = shared_folder(tmp_path_factory) / f"deployed-{name}"
    with FileLock(f"{folder}.lock"), catch_warnings(action="ignore"):
        if not folder.exists():
            folder.mkdir()
            _make(name, folder)
    draw = {"classes": classes, "faults": label_lists, "numbers": numbers, "text": texts}[name]
    return Deployed(folder / f"{name}.edgeuq", draw)
