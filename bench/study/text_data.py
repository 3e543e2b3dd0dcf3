"""The study's text data sets."""

import csv
import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np

DATA_SETS = ("20newsgroups", "amazon_mixed", "imdb", "sst2", "wiki_citation_2018")


@dataclass(frozen=True)
class Split:
    texts: list[str]
    labels: np.ndarray

    def sample(self, rows: int | None) -> "Split":
        """The first rows, which `read_split` has shuffled."""
        return Split(self.texts[:rows], self.labels[:rows])

    def write(self, path: Path) -> None:
        with path.open("w", encoding="utf-8", newline="") as stream:
            rows = zip(self.texts, self.labels, strict=True)
            csv.writer(stream).writerows([("text", "label"), *rows])


def split_file(data: Path, name: str, split: str) -> Path:
    return next((data / name).glob(f"{split}.csv*"), data / name / f"{split}.csv")


def read_table(path: Path) -> list[list[str]]:
    """The rows under the header."""
    csv.field_size_limit(2**30)
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8", newline="") as stream:
        return list(csv.reader(stream))[1:]


def read_split(data: Path, name: str, split: str) -> Split:
    rows = read_table(split_file(data, name, split))
    order = np.random.default_rng(0).permutation(len(rows))
    return Split([rows[at][0] for at in order], np.array([rows[at][1] for at in order]))
