"""The study's pictures: each method against softmax, and the two sweeps."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

_COLOURS = {"CNN": "#e69f00", "transformer": "#0072b2"}


def draw_plots(pairs: dict[str, dict], folder: Path) -> None:
    _differences(pairs).savefig(folder / "methods.png", dpi=90)
    _sweeps(pairs).savefig(folder / "sweeps.png", dpi=90)


def _kind(pair_name: str) -> str:
    return "CNN" if pair_name.endswith("CNN") else "transformer"


def _differences(pairs: dict[str, dict]) -> Figure:
    methods = list(next(iter(pairs.values()))["test"])[1:]
    figure = Figure((12, 7), layout="constrained")
    titles = {"aurc": "Finding errors: AURC", "nll": "Probabilities: NLL"}
    for part, (loss, title) in zip(figure.subfigures(2), titles.items(), strict=True):
        part.suptitle(f"{title} less softmax's, with 95% intervals. Left of the line is better.")
        changed = [
            method
            for method in methods
            if any(any(pair["test"][method]["less_softmax"][loss]) for pair in pairs.values())
        ]
        shown = [each for each in changed if loss == "aurc" or each != "dropout entropy"]
        for axes, method in zip(part.subplots(1, len(shown), sharey=True), shown, strict=True):
            for at, (name, pair) in enumerate(pairs.items()):
                value, low, high = pair["test"][method]["less_softmax"][loss]
                axes.plot([low, high], [at, at], color=_COLOURS[_kind(name)])
                axes.plot(value, at, "o", color=_COLOURS[_kind(name)], markersize=4)
            axes.axvline(0, color="grey", linewidth=0.8)
            axes.set_title(method, fontsize=10)
            axes.set_yticks(range(len(pairs)), list(pairs))
            axes.set_ylim(len(pairs) - 0.5, -0.5)
            axes.locator_params("x", nbins=2, steps=[1, 2, 5])
            axes.tick_params(labelsize=8)
    return figure


def _sweeps(pairs: dict[str, dict]) -> Figure:
    figure = Figure((12, 3.8), layout="constrained")
    error, auroc, rate = figure.subplots(1, 3)
    for kind, colour in _COLOURS.items():
        own = [pair for name, pair in pairs.items() if _kind(name) == kind]
        for masks, style in (("stratified", "-"), ("independent", "--")) if own else ():
            ks = list(own[0]["ks"][masks])
            for axes, name in ((error, "error"), (auroc, "error_auroc")):
                means = [np.mean([pair["ks"][masks][k][name] for pair in own]) for k in ks]
                axes.plot(list(map(int, ks)), means, style, color=colour, label=f"{kind}, {masks}")
        for pair in own:
            change = [each["less_softmax"]["nll"][0] for each in pair["rates"].values()]
            rate.plot(list(map(float, pair["rates"])), change, color=colour, marker=".")
    error.set(xscale="log", yscale="log", xlabel="K", title="Sampling error of the probabilities")
    error.legend(fontsize=8)
    auroc.set(xscale="log", xlabel="K", title="Error AUROC of Mean MC")
    rate.axhline(0, color="grey", linewidth=0.8)
    rate.set(xlabel="dropout rate", title="Each pair's NLL: Mean MC less softmax")
    return figure
