"""Bundles against their sources' own pipelines, on real photos read from their JPEG files.

    python bench/own_pipelines.py DATA/imagenet_samples/photos.tar build/own-pipelines [MODEL...]

It needs timm, as in the environment of `make test-slow`. Each bundle and each side's probabilities
are kept in the folder, so a second run goes on where the first stopped.
"""

import sys
import tarfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import edgeuq
from edgeuq.export import export

MODELS = ("timm/resnet18.a1_in1k", "microsoft/resnet-50", "google/vit-base-patch16-224")
PHOTOS_A_FILE = 50

Score = Callable[[Path], np.ndarray]


def own_pipeline(name: str) -> Score:
    if name.startswith("timm/"):
        import timm

        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return lambda path: model(transform(Image.open(path).convert("RGB"))[None])[0].softmax(0)

    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    pipeline = transformers.pipeline("image-classification", name, image_processor=processor)
    # Its last step only sorts the classes by name, and two of them share one.
    return lambda path: pipeline.forward(pipeline.preprocess(str(path))).logits[0].softmax(0)


def bundle_of(name: str, folder: Path) -> Score:
    if not (bundle := folder / "model.edgeuq").exists():
        export(name, bundle)
    model = edgeuq.load(bundle, device="cpu", threads=torch.get_num_threads())
    return lambda path: model.score(path).probabilities[0]


def probabilities(make: Callable[[], Score], photos: list[Path], stem: Path) -> np.ndarray:
    score, parts = None, []
    for start in range(0, len(photos), PHOTOS_A_FILE):
        if not (file := stem.with_name(f"{stem.name}-{start}.npy")).exists():
            score = score or make()
            with torch.no_grad():
                part = [np.asarray(score(path)) for path in photos[start : start + PHOTOS_A_FILE]]
            np.save(stem.with_suffix(".npy"), part)
            stem.with_suffix(".npy").rename(file)
        parts.append(np.load(file))
    return np.concatenate(parts)


def compare(name: str, photos: list[Path], folder: Path) -> str:
    folder.mkdir(exist_ok=True)
    found = probabilities(lambda: bundle_of(name, folder), photos, folder / "bundle")
    expected = probabilities(lambda: own_pipeline(name), photos, folder / "own")
    same = int((found.argmax(axis=1) == expected.argmax(axis=1)).sum())
    return f"| `{name}` | {same} of {len(photos)} | {np.abs(found - expected).max():.1e} |"


def main(archive: Path, folder: Path, *names: str) -> None:
    with tarfile.open(archive) as photos:
        photos.extractall(
            folder,
            [p for p in photos if p.name.startswith("test/") and not (folder / p.name).exists()],
            filter="data",
        )
    files = sorted(folder.glob("test/*/*.jpg"))
    print("| Model | Same label | Largest difference in probability |\n| --- | --- | --- |")
    for name in names or MODELS:
        print(compare(name, files, folder / name.partition("/")[2]), flush=True)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
