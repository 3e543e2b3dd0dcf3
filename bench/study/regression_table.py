"""The regression figures over splits, beside the published ones."""

import csv
from collections import Counter
from pathlib import Path

import numpy as np

_PUBLISHED_AS = {
    "concrete": "Concrete Strength",
    "energy": "Energy Efficiency",
    "wine_quality_red": "Wine Quality Red",
    "yacht": "Yacht Hydrodynamics",
    "kin8nm": "Kin8nm",
    "power_plant": "Power Plant",
}
_FIGURES = {"log_likelihood": "Log-likelihood", "rmse": "RMSE"}
_TITLES = {
    "published": "Published MC dropout",
    "mc": "`mc`",
    "ensemble": "`ensemble`, fitted",
    "laplace": "`laplace`",
    "gaussian": "`gaussian`",
    "exported_ensemble": "`ensemble`, exported",
    "best_of_one_network": "Best on one network",
    "best": "Best of all",
}


def read_published(data: Path) -> dict[str, dict]:
    """The grid-search columns, each as a mean and its standard error."""
    with (data / "regression_reference" / "published_results.csv").open(newline="") as file:
        rows = {row["dataset"]: row for row in csv.DictReader(file)}
    return {
        name: {
            figure: [float(rows[title][column]), float(rows[title][f"{column}_se"])]
            for figure, column in (("rmse", "rmse_grid"), ("log_likelihood", "ll_grid"))
        }
        for name, title in _PUBLISHED_AS.items()
    }


def summarise(
    rates: list[float], validation: list[dict], test: list[dict], published: dict
) -> dict:
    """`validation` and `test` hold, for each split, every method's figures."""
    methods = list(validation[0])
    candidates = {
        "best_of_one_network": [method for method in methods if method != "exported_ensemble"],
        "best": methods,
    }
    chosen = {
        name: [_likeliest(split, among) for split in validation]
        for name, among in candidates.items()
    }
    used = {method: [method] * len(test) for method in methods} | chosen
    figures = {
        name: _over_splits([split[method] for split, method in zip(test, each, strict=True)])
        for name, each in used.items()
    }
    mean, error = published["log_likelihood"]
    bar = round(mean - 2 * error, 4)
    return {
        "splits": len(test),
        "dropout_rates": dict(Counter(sorted(rates))),
        "chosen": {name: dict(Counter(each).most_common()) for name, each in chosen.items()},
        "validation": {name: _over_splits([s[name] for s in validation]) for name in methods},
        "test": {"published": published} | figures,
        "bar": bar,
        "reaches_bar": {name: figures[name]["log_likelihood"][0] >= bar for name in chosen},
    }


def markdown(summaries: dict[str, dict]) -> str:
    """A table for each figure, with a column for each set."""
    tables = []
    for figure, heading in _FIGURES.items():
        rows = [[heading, *(f"`{name}`" for name in summaries)], ["---"] * (len(summaries) + 1)]
        for name, title in _TITLES.items():
            digits = 2 if name == "published" else 3
            cells = (_cell(*each["test"][name][figure], digits) for each in summaries.values())
            rows.append([title, *cells])
        tables.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    verdicts = (
        f"- {_TITLES[name]}: within two published standard errors, or better, on "
        + (", ".join(f"`{n}`" for n, s in summaries.items() if s["reaches_bar"][name]) or "no set")
        for name in ("best_of_one_network", "best")
    )
    return "\n\n".join([*tables, "\n".join(verdicts)])


def _likeliest(figures: dict, methods: list[str]) -> str:
    return max(methods, key=lambda method: figures[method]["log_likelihood"])


def _over_splits(splits: list[dict]) -> dict[str, list[float | None]]:
    """Each figure's mean and standard error. One split has no standard error."""
    summary = {}
    for figure in _FIGURES:
        values = np.array([split[figure] for split in splits])
        error = float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else None
        summary[figure] = [round(float(values.mean()), 5), error and round(error, 5)]
    return summary


def _cell(mean: float, error: float | None, digits: int) -> str:
    return f"{mean:.{digits}f}" + ("" if error is None else f" ± {error:.{digits}f}")
