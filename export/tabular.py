"""An MLP on standardised columns. The bundle takes raw rows, and scales them itself."""

import torch
from torch import nn

import edgeuq
from edgeuq.export import export

torch.manual_seed(0)
rows = torch.randn(500, 2) * torch.tensor([15.0, 0.4]) + torch.tensor([70.0, 2.0])
faulty = (rows[:, 0] + 40 * rows[:, 1] + 8 * torch.randn(500) > 160).long()
mean, std = rows.mean(0), rows.std(0)

model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 2))
optimiser = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(200):
    optimiser.zero_grad()
    nn.functional.cross_entropy(model((rows - mean) / std), faulty).backward()
    optimiser.step()

# With names stored, a data file's columns may come in any order.
preprocess = {"features": ["temperature", "vibration"], "mean": mean, "std": std}
result = export(model, "pump.edgeuq", force=True, preprocess=preprocess, labels=["sound", "faulty"])
scores = edgeuq.load(result.path).score([[55, 1.5], [78, 2.05], [100, 2.8]], method="mc")
print(scores.prediction, scores.uncertainty)
