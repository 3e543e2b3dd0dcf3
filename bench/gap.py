"""Draw every regression head on made-up rows with a gap, and with noise that varies.

python bench/gap.py docs/methods.png
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tabular import export_trained_mlp

import edgeuq
from edgeuq.fit import fit_head

METHODS = ("ensemble", "laplace", "bbb", "gaussian", "quantile")
ROWS, GAP, EDGE, SHOWN = 600, 1.5, 4.0, 6.0
BLUE, ORANGE, INK = "#0072b2", "#d55e00", "#57606a"


def true_noise(x: np.ndarray) -> np.ndarray:
    return 0.05 + 0.35 / (1 + np.exp(-1.5 * (np.abs(x + 3.5) - 5.5)))


def make_rows() -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    x = random.uniform(GAP, EDGE, ROWS) * random.choice([-1, 1], ROWS)
    return x, np.sin(1.3 * x) + random.normal(0, true_noise(x))


def print_figures(method: str, grid: np.ndarray, scores: edgeuq.Scores) -> None:
    gap, outside = np.abs(grid) < GAP, np.abs(grid) > EDGE
    known = ~gap & ~outside
    noise_error = np.abs(scores.aleatoric_std / true_noise(grid) - 1)[known].mean()
    line = f"{method:9} aleatoric_std off the true noise by {noise_error:.0%}"
    if hasattr(scores, "epistemic_std"):
        on, between, beyond = (scores.epistemic_std[at].mean() for at in (known, gap, outside))
        line += (
            f"; epistemic_std {on:.3f} on the data, {between:.3f} in the gap, {beyond:.3f} outside"
        )
    print(line)


def draw(path: Path, x: np.ndarray, y: np.ndarray, grid: np.ndarray, scored: dict) -> None:
    figure = Figure((13, 4.6), layout="constrained")
    panels = figure.subplots(2, len(scored), sharex=True, sharey="row", height_ratios=[3, 2])
    for (method, scores), (top, bottom) in zip(scored.items(), panels.T, strict=True):
        top.fill_between(grid, *scores.quantiles([0.05, 0.95]).T, color="#a9d3ee", linewidth=0)
        top.scatter(x, y, 2, color=INK, alpha=0.5, linewidths=0)
        top.plot(grid, scores.prediction, color="black", linewidth=1)
        top.set(title=method, ylim=(-3.5, 3.5), xlim=(-SHOWN, SHOWN))
        noise = np.where((np.abs(grid) >= GAP) & (np.abs(grid) <= EDGE), true_noise(grid), np.nan)
        bottom.plot(grid, noise, color="#c8ccd1", linewidth=5, label="true noise")
        bottom.plot(grid, scores.aleatoric_std, color=BLUE, label="aleatoric_std")
        if hasattr(scores, "epistemic_std"):
            bottom.plot(grid, scores.epistemic_std, color=ORANGE, label="epistemic_std")
        bottom.set(ylim=(0, 0.8))
    for panel in panels.flat:
        panel.spines[["top", "right"]].set_visible(False)
    panels[0, 0].set_ylabel("prediction and 90% range")
    panels[1, 0].set_ylabel("standard deviation")
    legend = panels[1, 0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", type=Path)
    picture = parser.parse_args().picture
    (x, y), grid = make_rows(), np.linspace(-SHOWN, SHOWN, 400)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "train.csv")
        np.savetxt(data, np.column_stack([x, y]), delimiter=",", header="x,target", comments="")
        bundle = export_trained_mlp(data, Path(folder, "gap.edgeuq"), dropout=0)
        for method in METHODS:
            fit_head(method, data, bundle)
        model = edgeuq.load(bundle)
        scored = {method: model.score(grid[:, None], method=method) for method in METHODS}
    for method, scores in scored.items():
        print_figures(method, grid, scores)
    draw(picture, x, y, grid, scored)


if __name__ == "__main__":
    main()
