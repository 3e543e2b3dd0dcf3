"""Train a small network to read the handwritten digits that come with scikit-learn.

Writes model.pt, preprocess.json and folders of pictures into demo/digits.
"""

import json

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from training import empty_folder, train


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def main():
    folder = empty_folder("digits")
    torch.manual_seed(0)
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    pixels = (digits.images[order] * 255 / 16).astype(np.uint8)
    labels = digits.target[order]
    training, validation, unseen = np.split(np.arange(len(labels)), [700, 1600])
    for name, rows in (("train", training), ("validation", validation)):
        for row in rows:
            save(folder / name / str(labels[row]) / f"{row}.png", pixels[row])

    # What a camera sees: more digits, until its lamp fails and they go dim.
    frames = [*pixels[unseen[:150]], *pixels[unseen[150:]] // 4]
    for number, frame in enumerate(frames, 1):
        save(folder / "frames" / f"{number:03}.png", frame)

    features = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    head = [nn.Linear(144, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 10)]
    model = nn.Sequential(*features, *head)
    inputs = torch.tensor(pixels[training, None] / 255, dtype=torch.float32)
    train(model, lambda rows: model(inputs[rows]), torch.tensor(labels[training]), epochs=15)
    torch.save(model, folder / "model.pt")
    (folder / "preprocess.json").write_text(json.dumps({"size": 8, "channels": 1}) + "\n")
    print(f"Trained a small network on {len(training)} digits. Wrote demo/digits/model.pt")


if __name__ == "__main__":
    main()
