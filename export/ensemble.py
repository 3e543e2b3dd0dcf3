"""Train five small classifiers, export them as one deep ensemble, and see where they disagree.

python export/ensemble.py

With saved models, the export is: edgeuq export a.pt b.pt c.pt --labels inner,outer
"""

import numpy as np
import torch
from torch import nn

import edgeuq
from edgeuq.export import export


def train_member(seed: int, points: torch.Tensor, rings: torch.Tensor) -> nn.Module:
    torch.manual_seed(seed)  # members differ only in where their weights start
    member = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
    optimiser = torch.optim.Adam(member.parameters(), 0.03)
    for _ in range(300):
        optimiser.zero_grad()
        nn.functional.cross_entropy(member(points), rings).backward()
        optimiser.step()
    return member


# Two noisy arcs, of radius 1 and 2, in the upper half of the plane.
torch.manual_seed(0)
rings, angles = torch.randint(2, (500,)), torch.pi * torch.rand(500)
radii = 1 + rings + 0.3 * torch.randn(500)
points = radii[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1)

members = [train_member(seed, points, rings) for seed in range(5)]
export(
    members,
    "arcs.edgeuq",
    labels=["inner", "outer"],
    preprocess={"features": ["x", "y"], "mean": 0, "std": 1},
    force=True,
)

places = {"on an arc": (0, 2.2), "between the arcs": (0, 1.5), "far from both": (-3, -4)}
scores = edgeuq.load("arcs.edgeuq").score(np.array(list(places.values())), method="ensemble")
print(f"{'':18}prediction  aleatoric  epistemic")
for row, place in enumerate(places):
    parts = f"{scores.expected_entropy[row]:9.3f}  {scores.mutual_information[row]:9.3f}"
    print(f"{place:18}{scores.prediction[row]:12}{parts}")
