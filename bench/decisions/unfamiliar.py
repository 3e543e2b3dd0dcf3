"""Measure what `--max-novelty 0.99` defers, on a copy of a bundle with no fitted parts.

python bench/decisions/unfamiliar.py photos PHOTOS resnet50.edgeuq
python bench/decisions/unfamiliar.py texts DATA/sst2 sst2.edgeuq

Novelty is fitted on the train rows and ranked among the validation rows. For texts, it also gives
the AUROC of each measure before and after `calibrate`. The sentences of german.txt are
model-written.
"""

import argparse
import csv
import string
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

import edgeuq
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_novelty
from edgeuq.uncertainty.metrics import auroc

FRAME = (480, 640, 3)
EACH = 60  # made-up rows of each kind


def odd_frames(test: list[Path], rng: np.random.Generator) -> dict[str, list]:
    def frames(mean: float, noise: float, count: int) -> list[np.ndarray]:
        """A sensor's noise, of any strength up to the one given."""
        levels = np.linspace(0, noise, count)
        return [rng.normal(mean, n, FRAME).clip(0, 255).astype(np.uint8) for n in levels]

    photos = [Image.open(path).convert("RGB") for path in test[:: len(test) // EACH]]
    sizes = rng.integers(224, 721, EACH // 3)
    return {
        "black frames": frames(0, 4, EACH // 3),
        "white frames": frames(255, 4, EACH // 3),
        "noise": [rng.integers(0, 256, (size, size, 3), np.uint8) for size in sizes],
        "blurred by 6 pixels": [each.filter(ImageFilter.GaussianBlur(6)) for each in photos],
    }


def odd_texts(data: Path, rng: np.random.Generator) -> dict[str, list]:
    def word() -> str:
        return "".join(rng.choice(list(string.ascii_lowercase), rng.integers(2, 10)))

    return {
        "random letters": [" ".join(word() for _ in range(n)) for n in rng.integers(3, 16, EACH)],
        "German": Path(__file__).with_name("german.txt").read_text("utf-8").splitlines(),
        "clinc150_oos": read_texts(data.with_name("clinc150_oos") / "test.csv")[0],
    }


def read_texts(path: Path) -> tuple[list[str], list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row.get("label", "") for row in rows]


def read_photos(folder: Path) -> tuple[list[Path], list[str]]:
    paths = sorted(folder.glob("*/*"))
    return paths, [path.parent.name for path in paths]


def read_split(data: Path, name: str) -> tuple[list, list[str]]:
    return read_photos(data / name) if (data / name).is_dir() else read_texts(data / f"{name}.csv")


def show_deferred(model: edgeuq.Predictor, test: edgeuq.EncodedRows, odd: dict[str, list]) -> None:
    known = model.score(test, max_novelty=0.99)
    print(f"test rows: {known.defer.mean():.1%} of {len(known):,} deferred")
    for name, rows in odd.items():
        scores = model.score(rows, max_novelty=0.99)
        is_odd = np.arange(len(known) + len(scores)) >= len(known)
        aurocs = (
            f"{measure} {auroc(np.append(known.fields()[measure], values), is_odd):.3f}"
            for measure, values in scores.fields().items()
            if measure in ("least_confidence", "novelty", "hybrid")
        )
        print(f"{name}: {scores.defer.mean():.1%} of {len(rows):,}; AUROC of {', '.join(aurocs)}")


def show_error_aurocs(model: edgeuq.Predictor, test: edgeuq.EncodedRows, labels: list[str]) -> None:
    names = np.array([model.labels[int(x)] if x.isdigit() else x for x in labels])
    before, after = (model.score(test, method="mc", raw=raw) for raw in (True, False))
    for measure in after.measures:
        found = (auroc(getattr(s, measure), s.prediction != names) for s in (before, after))
        print("AUROC for errors of {}: {:.3f} raw, {:.3f} calibrated".format(measure, *found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=["photos", "texts"])
    parser.add_argument("data", type=Path, help="holds train, validation and test")
    parser.add_argument("bundle", type=Path)
    arguments = parser.parse_args()
    data, is_text, rng = arguments.data, arguments.kind == "texts", np.random.default_rng(0)
    splits = [read_split(data, name) for name in ("train", "validation", "test")]
    plain = edgeuq.load(arguments.bundle, threads=1)
    train, validation, test = ((plain.encode(rows), labels) for rows, labels in splits)
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder, "fitted.edgeuq")
        fit_novelty(train, arguments.bundle, holdout=validation[0], output=bundle, threads=1)
        model = edgeuq.load(bundle, threads=1)
        odd = odd_texts(data, rng) if is_text else odd_frames(splits[2][0], rng)
        show_deferred(model, test[0], odd)
        if is_text:
            (fit,) = calibrate(validation, bundle, method="mc", threads=1)
            print(f"Novelty's share of hybrid: {fit.novelty_share}")
            model.reload()
            show_error_aurocs(model, *test)


if __name__ == "__main__":
    main()
