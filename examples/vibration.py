"""Simulate an accelerometer on a pump, and train a small network to find a faulty bearing.

Writes model.pt, channels.json and recordings into demo/vibration. A recording is a CSV file with
20 samples a second, and the columns time, x, y, z and label.
"""

import csv
import json

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn
from training import empty_folder, train

AXES, WINDOW, RATE, SAMPLES = ["x", "y", "z"], 64, 20, 2400


def simulate(random, is_faulty):
    """The pump hums. A faulty bearing adds a higher note, which may be too faint to make out."""

    def note(cycles):
        pitch = random.normal(cycles, 0.2) / WINDOW
        return np.sin(2 * np.pi * (pitch * np.arange(len(is_faulty))[:, None] + random.random(3)))

    rattle = random.uniform(0.2, 0.45) * is_faulty[:, None] * note(17)
    return random.uniform(0.8, 1.2) * note(3) + rattle + random.normal(0, 0.3, rattle.shape)


def record(random, path, loose_from=SAMPLES, fault_samples=400):
    """With one fault. From `loose_from` on, the sensor feels less of the pump."""
    is_faulty = np.zeros(SAMPLES, bool)
    is_faulty[random.integers(400, 1600) :][:fault_samples] = True
    samples = simulate(random, is_faulty).round(3)
    samples[loose_from:] = (0.5 * samples[loose_from:]).round(3)
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        lines = zip(
            np.arange(SAMPLES) / RATE, *samples.T, np.where(is_faulty, "fault", "ok"), strict=True
        )
        csv.writer(file).writerows([["time", *AXES, "label"], *lines])
    return sliding_window_view(samples, WINDOW, 0)[::8], is_faulty[WINDOW - 1 :: 8]


def main():
    folder = empty_folder("vibration")
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    recorded = {
        name: [record(random, folder / name / f"{number:02}.csv") for number in range(count)]
        for name, count in {"train": 20, "validation": 30, "test": 20}.items()
    }
    record(random, folder / "monday.csv")
    record(random, folder / "tuesday.csv", loose_from=SAMPLES // 2, fault_samples=0)
    (folder / "channels.json").write_text(json.dumps({"features": AXES, "window": WINDOW}) + "\n")

    features = [nn.Conv1d(3, 16, 15, stride=2), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()]
    model = nn.Sequential(*features, nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 2))
    windows, labels = (
        torch.tensor(np.concatenate(each)) for each in zip(*recorded["train"], strict=True)
    )
    train(model, lambda rows: model(windows[rows].float()), labels.long(), epochs=4)
    torch.save(model, folder / "model.pt")
    print("Trained a small network on 20 recordings. Wrote demo/vibration/model.pt")


if __name__ == "__main__":
    main()
