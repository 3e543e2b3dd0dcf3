"""From a table of numbers to predictions with 90% intervals, by a model that learns its noise.

python export/regression.py DATA/kin8nm

The folder holds train.csv, validation.csv and test.csv, whose last column is `target`.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import edgeuq
from edgeuq.calibration import calibrate
from edgeuq.export import export


class MeanAndVariance(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(features, 64), nn.ReLU(), nn.Dropout(0.1))
        self.last = nn.Linear(64, 2)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        mean, spread = self.last(self.body(x)).unbind(dim=1)
        return {"mean": mean, "variance": nn.functional.softplus(spread)}


folder = Path(sys.argv[1])
*features, _ = (folder / "train.csv").read_text().partition("\n")[0].split(",")
train, test = (
    np.loadtxt(folder / f"{n}.csv", delimiter=",", skiprows=1) for n in ("train", "test")
)
centre, scale = train.mean(axis=0), train.std(axis=0)
standard = torch.tensor((train - centre) / scale, dtype=torch.float32)

torch.manual_seed(0)
model = MeanAndVariance(len(features))
optimiser = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(600):
    said = model(standard[:, :-1])
    optimiser.zero_grad()
    nn.functional.gaussian_nll_loss(said["mean"], standard[:, -1], said["variance"]).backward()
    optimiser.step()

# With the scaling stored, the bundle takes raw rows and answers in the target's units.
bundle = export(
    model,
    f"{folder.name}.edgeuq",
    output_kind="gaussian",
    model_output="mean,variance",
    preprocess={
        "features": features,
        "mean": centre[:-1],
        "std": scale[:-1],
        "target_mean": centre[-1],
        "target_std": scale[-1],
    },
    force=True,
).path
calibrate(folder / "validation.csv", bundle)

scores = edgeuq.load(bundle).score(test[:, :-1], method="mc", coverage=0.9)
for name, values in scores.fields().items():
    print(f"{name:14}", values[:4].round(2))
covered = (scores.lower <= test[:, -1]) & (test[:, -1] <= scores.upper)
print(f"The intervals hold {covered.mean():.1%} of the {len(test):,} test targets.")
