"""The small regression model that the studies of heads start from."""

import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

from edgeuq import EdgeuqWarning
from edgeuq.export import export


def trained_mlp(data: Path, dropout: float, steps: int = 2000) -> tuple[nn.Module, dict]:
    """Fits the last column of a CSV file by least squares, so the model knows nothing of noise."""
    table = np.loadtxt(data, delimiter=",", skiprows=1)
    mean, std = table.mean(axis=0), table.std(axis=0)
    scaled = torch.tensor((table - mean) / std).float()
    torch.manual_seed(0)
    layers = [nn.Linear(table.shape[1] - 1, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU()]
    model = nn.Sequential(*layers, nn.Dropout(dropout), nn.Linear(64, 1))
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=steps)
    for batch in torch.randint(len(scaled), (steps, 128)):
        optimiser.zero_grad()
        nn.functional.mse_loss(model(scaled[batch, :-1]), scaled[batch, -1:]).backward()
        optimiser.step()
        schedule.step()
    scaling = {"mean": mean[:-1], "std": std[:-1], "target_mean": mean[-1], "target_std": std[-1]}
    return model, {name: each.tolist() for name, each in scaling.items()}


def export_trained_mlp(data: Path, bundle: Path, *, dropout: float, steps: int = 2000) -> Path:
    model, scaling = trained_mlp(data, dropout, steps)
    with warnings.catch_warnings(action="ignore", category=EdgeuqWarning):
        return export(model, bundle, output_kind="value", preprocess=scaling).path
