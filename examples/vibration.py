"""Simulate an accelerometer on a pump, and train a small network to find a faulty bearing.

Writes model.pt and five .npz files into demo/vibration. In each, `X` holds windows of
3 axes by 64 readings, and `y` their labels.
"""

import numpy as np
import torch
from torch import nn
from training import empty_folder, train

AXES, READINGS = 3, 64
FAULT_SHARE = 0.05


def simulate(random, count):
    """The pump hums. A faulty bearing adds a higher note, which may be too faint to make out."""

    def note(cycles, loudness):
        pitch = random.normal(cycles, 0.2, (count, 1, 1)) / READINGS
        phase = random.random((count, AXES, 1))
        return loudness[:, None, None] * np.sin(2 * np.pi * (pitch * np.arange(READINGS) + phase))

    is_faulty = random.random(count) < FAULT_SHARE
    hum = note(3, random.uniform(0.8, 1.2, count))
    rattle = note(17, is_faulty * random.uniform(0.13, 0.45, count))
    noise = random.normal(0, 0.3, hum.shape)
    return (hum + rattle + noise).astype(np.float32), np.where(is_faulty, "fault", "ok")


def main():
    folder = empty_folder("vibration")
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    sizes = {"train": 4000, "validation": 4000, "test": 4000, "monday": 2000, "tuesday": 2000}
    data = {name: simulate(random, size) for name, size in sizes.items()}
    data["tuesday"][0][1200:] *= 0.6  # the sensor works loose, and feels less of the pump
    for name, (windows, labels) in data.items():
        np.savez(folder / f"{name}.npz", X=windows, y=labels)

    features = [nn.Conv1d(AXES, 16, 15, stride=2), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()]
    model = nn.Sequential(*features, nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 2))
    windows, labels = data["train"]
    inputs, targets = torch.tensor(windows), torch.tensor(labels == "fault").long()
    weights = torch.tensor([FAULT_SHARE, 1 - FAULT_SHARE])  # so that both classes count alike
    train(model, lambda rows: model(inputs[rows]), targets, epochs=6, class_weights=weights)
    torch.save(model, folder / "model.pt")
    print(f"Trained a small network on {len(labels):,} windows. Wrote demo/vibration/model.pt")


if __name__ == "__main__":
    main()
