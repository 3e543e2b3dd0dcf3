"""Try two published alternatives on validation rows: normalised logits, and unit-length features.

python bench/decisions/alternatives.py texts DATA/sst2 sst2.edgeuq
python bench/decisions/alternatives.py texts DATA/clinc150 minilm-clinc150.edgeuq
python bench/decisions/alternatives.py photos PHOTOS resnet50.edgeuq

The first (Cattelan and Silva 2024) would find errors in place of `least-confidence`, and the
second (Mueller and Hein 2025) would change the features that `novelty` reads. Each view is also
tried alone, always without the statistics of the raw input. No test row is used.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from unfamiliar import odd_frames, read_split

from edgeuq.arrays import Array
from edgeuq.bundle import open_bundle
from edgeuq.fit.distances import fit_clusters
from edgeuq.runtime.encoded import draw
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.uncertainty.distributions import softmax
from edgeuq.uncertainty.metrics import auroc
from edgeuq.uncertainty.novelty import combine
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.summary import Draws

NORMS = range(1, 9)
OTHER_TEXTS, OTHER_ROWS = ("clinc150_oos", "sst2", "goemotions"), 300
RESAMPLES = 200


def show_logits(logits: Array, truth: Array) -> None:
    """The norm is picked on the rows that judge it, which can only flatter it."""
    logits = logits.astype(np.float64)
    wrong, centred = logits.argmax(axis=1) != truth, logits - logits.mean(axis=1, keepdims=True)
    usual = 1 - softmax(logits).max(axis=1)
    scores = {p: -(centred.max(axis=1) / np.linalg.norm(centred, p, 1)).round(9) for p in NORMS}
    best = max(scores, key=lambda p: auroc(scores[p], wrong))
    resamples = np.random.default_rng(0).integers(len(wrong), size=(RESAMPLES, len(wrong)))
    gains = [auroc(scores[best][at], wrong[at]) - auroc(usual[at], wrong[at]) for at in resamples]
    print(
        f"AUROC for {wrong.sum()} errors: {auroc(usual, wrong):.3f} by least-confidence, "
        f"{auroc(scores[best], wrong):.3f} by normalised logits with p = {best}; "
        f"standard error of the difference {np.std(gains):.3f}"
    )


def show_features(train: Draws, classes: Array, known: Draws, odd: dict[str, Draws]) -> None:
    def log_distances(scaled: Callable[[Array], Array]) -> list[Array]:
        """[views, rows] for the known rows, and then for each kind of odd ones."""
        fits = {name: fit_clusters(scaled(rows), classes) for name, rows in train.views.items()}
        return [
            np.array([fit.log_distance(scaled(draws.views[name])) for name, fit in fits.items()])
            for draws in (known, *odd.values())
        ]

    plain = log_distances(lambda rows: rows)
    ways = {
        "every view": plain,
        "every view at unit length": log_distances(lambda x: x / np.sqrt(np.vecdot(x, x))[:, None]),
        **{f"{name} alone": [x[at : at + 1] for x in plain] for at, name in enumerate(train.views)},
    }
    for title, logs in ways.items():
        familiar, *others = (combine(each, logs[0].std(axis=1)) for each in logs)
        pooled = (np.append(familiar, each) for each in others)
        found = (auroc(each, np.arange(len(each)) >= len(familiar)) for each in pooled)
        figures = (f"{name} {value:.3f}" for name, value in zip(odd, found, strict=True))
        print(f"AUROC from {title}: {', '.join(figures)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=["photos", "texts"])
    parser.add_argument("data", type=Path, help="holds train and validation")
    parser.add_argument("bundle", type=Path)
    given = parser.parse_args()
    engine = open_engine(open_bundle(given.bundle), LoadOptions("cpu", 1))
    manifest, data = engine.bundle.manifest, given.data

    def drawn(rows: list) -> Draws:
        views = tuple(manifest.encoders[0].views)
        return draw(engine, rows, (engine.method(Sampling()),), views)[0]

    def indices(labels: list[str]) -> Array:
        return np.array([int(x) if x.isdigit() else manifest.labels.index(x) for x in labels])

    train, validation = (read_split(data, name) for name in ("train", "validation"))
    if given.kind == "texts":
        others = (data.with_name(name) for name in OTHER_TEXTS if name != data.name)
        odd = {each.name: read_split(each, "validation")[0][:OTHER_ROWS] for each in others}
    else:
        odd = odd_frames(validation[0], np.random.default_rng(1))
    known = drawn(validation[0])
    show_logits(known.noise_free, indices(validation[1]))
    odd_draws = {name: drawn(rows) for name, rows in odd.items()}
    show_features(drawn(train[0]), indices(train[1]), known, odd_draws)


if __name__ == "__main__":
    main()
