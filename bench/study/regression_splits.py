"""The published splits of the regression sets."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

Rows = tuple[np.ndarray, np.ndarray]  # inputs and targets


@dataclass(frozen=True, eq=False)
class Split:
    """Tables whose last column is the target."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    def standardised_train(self) -> np.ndarray:
        return (self.train - self.train.mean(axis=0)) / self.train.std(axis=0)

    def scaling(self) -> dict[str, np.ndarray]:
        mean, std = self.train.mean(axis=0), self.train.std(axis=0)
        return {"mean": mean[:-1], "std": std[:-1], "target_mean": mean[-1], "target_std": std[-1]}


def as_rows(table: np.ndarray) -> Rows:
    return table[:, :-1], table[:, -1]


def read_splits(folder: Path, count: int) -> list[Split]:
    """The validation rows are the last 20% of the training rows, in the published order.

    The files list only the test rows, and some sets are sorted. The published splits are the
    permutations of NumPy's legacy generator with seed 1, which gives the order of the others.
    """
    table, listed = _read(folder, "all"), _read(folder, "test_rows").astype(int)
    random, splits = np.random.RandomState(1), []
    for number in range(count):
        known, test = np.split(random.permutation(len(table)), [round(0.9 * len(table))])
        if set(test) != set(listed[listed[:, 0] == number, 1]):
            raise SystemExit(f"Split {number} of {folder} does not have the published test rows.")
        train, validation = np.split(known, [int(0.8 * len(known))])
        splits.append(Split(table[train], table[validation], table[test]))
    return splits


def _read(folder: Path, name: str) -> np.ndarray:
    plain = folder / f"{name}.csv"
    return np.loadtxt(plain if plain.exists() else f"{plain}.gz", delimiter=",", skiprows=1)
