"""Judging a model that predicts a number: its errors, its distribution and its intervals."""

from collections.abc import Sequence

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bench.intervals import Resampled, bootstrap, share, within_noise
from edgeuq.bench.results import Estimate, Point, Quality
from edgeuq.bench.tasks.judge import Judge, Judgement, MetricTable, Outcomes, PerRow
from edgeuq.tasks.regression.metrics import (
    gaussian_log_losses,
    pinball_losses,
    root_mean_squared_error,
)
from edgeuq.uncertainty.evidence import Groups, among
from edgeuq.uncertainty.scores import Scores

_LEVELS = np.arange(1, 20) / 20
_MOST_GROUPS, _ROWS_A_GROUP = 10, 40


def reduce(scores: Scores, targets: Array) -> PerRow:
    errors = targets - scores.prediction
    columns = {"predicted": scores.prediction}
    if hasattr(scores, "std"):
        quantiles = scores.quantiles(_LEVELS.tolist())
        columns |= {
            "nll": gaussian_log_losses(errors, scores.std),
            "pinball": pinball_losses(quantiles, targets, _LEVELS),
            "quantiles_below": (quantiles < targets[..., None]).sum(axis=-1),
            "low": quantiles[..., 0] - scores.prediction,
            "high": quantiles[..., -1] - scores.prediction,
        }
    if hasattr(scores, "lower"):
        is_inside = (scores.lower <= targets) & (targets <= scores.upper)
        columns["covered"] = np.asarray(is_inside.reshape(len(targets), -1).all(axis=1))
        columns["interval_width"] = scores.upper - scores.lower
    if hasattr(scores, "defer"):
        columns["accepted"] = ~scores.defer
    return columns


def judge(outcomes: Outcomes, targets: Array, names: Sequence[str], thorough: bool) -> Judgement:
    columns, groups = outcomes.answers, outcomes.groups
    by_target = _by_target(columns, targets, names, groups)
    if names:
        columns, targets = _on_one_scale(columns, targets)
    predicted = columns["predicted"]
    means = [name for name in ("nll", "pinball", "interval_width") if name in columns]
    overall = bootstrap(
        lambda rows: (
            {"rmse": root_mean_squared_error(predicted[rows], targets[rows])}
            | {name: columns[name][rows].mean() for name in means}
        ),
        len(targets),
        groups=groups,
    )
    figures = {name: each.estimate() for name, each in (overall | by_target).items()}
    resampled: dict[tuple[str, str | None], Resampled] = {
        (name, None): each for name, each in overall.items()
    }
    if "covered" in columns:
        figures["interval_coverage"] = share(columns["covered"], groups)
    if (accepted := columns.get("accepted")) is not None:
        figures["accepted"] = share(accepted, groups)
        if "covered" in columns and accepted.any():
            figures["accepted_coverage"] = share(
                columns["covered"][accepted], among(groups, accepted)
            )
    if "nll" not in columns:
        return Judgement(Quality(metrics=figures), resampled)
    figures["quantile_error"] = _quantile_error(columns["quantiles_below"], groups)
    flat = {name: columns[name].ravel() for name in ("low", "high", "predicted")}
    curves = _interval_curves(flat, (targets - predicted).ravel())
    return Judgement(Quality(metrics=figures, curves=curves), resampled)


def _by_target(
    columns: PerRow, targets: Array, names: Sequence[str], groups: Groups
) -> dict[str, Resampled]:
    """Of several, each in its own units."""

    def figures(rows: Array) -> dict[str, float]:
        own = {"rmse": np.sqrt(np.square(columns["predicted"] - targets)[rows].mean(axis=0))}
        if "interval_width" in columns:
            own["interval_width"] = columns["interval_width"][rows].mean(axis=0)
        return {f"{key}:{name}": own[key][at] for key in own for at, name in enumerate(names)}

    return bootstrap(figures, len(targets), groups=groups) if names else {}


def _on_one_scale(columns: PerRow, targets: Array) -> tuple[PerRow, Array]:
    """Each target in units of its standard deviation, so that they can be averaged."""
    scale = np.where(np.ptp(targets, axis=0) > 0, targets.std(axis=0), 1)
    in_units = {"predicted", "pinball", "low", "high", "interval_width"} & columns.keys()
    scaled = {name: columns[name] / scale for name in in_units}
    if "nll" in columns:
        scaled["nll"] = columns["nll"] - np.log(scale)
    return columns | scaled, targets / scale


def _quantile_error(quantiles_below: Array, groups: Groups) -> Estimate:
    """The mean gap between a level and the share of targets at or under its quantile.

    As with ECE, noise only adds to it, so its interval comes from the error of those shares.
    """

    def shares(rows: Array) -> Array:
        counts = np.bincount(quantiles_below[rows].ravel(), minlength=len(_LEVELS) + 1)
        return np.asarray(counts.cumsum()[:-1] / counts.sum())

    count = len(quantiles_below)
    observed = shares(np.arange(count))
    value = float(np.abs(observed - _LEVELS).mean())
    return within_noise(
        value, lambda rows: {"error": np.abs(shares(rows) - observed).mean()}, count, groups
    )


def _interval_curves(columns: PerRow, errors: Array) -> dict[str, tuple[Point, ...]]:
    """For groups of rows from the narrowest to the widest: the 90% claimed, and the 90% found."""
    widths = (columns["high"] - columns["low"]).astype(np.float32)  # so that equal widths tie
    order = np.lexsort((columns["predicted"], widths))
    groups = np.array_split(order, np.clip(len(order) // _ROWS_A_GROUP, 1, _MOST_GROUPS))
    heights = {
        "claimed_low": [columns["low"][rows].mean() for rows in groups],
        "claimed_high": [columns["high"][rows].mean() for rows in groups],
        "error_low": [np.quantile(errors[rows], _LEVELS[0], method="weibull") for rows in groups],
        "error_high": [np.quantile(errors[rows], _LEVELS[-1], method="weibull") for rows in groups],
    }
    return {
        name: tuple(
            Point((at + 0.5) / len(groups), float(height), len(groups[at]))
            for at, height in enumerate(values)
        )
        for name, values in heights.items()
    }


JUDGE = Judge(
    reduce=reduce,
    judge=judge,
    titles={
        "rmse": "RMSE",
        "pinball": "pinball",
        "quantile_error": "level error",
        "interval_coverage": "coverage",
        "interval_width": "mean width",
    },
    predictions=MetricTable(
        "Predictions",
        "Lower is better. RMSE judges the prediction, and NLL and pinball its whole distribution. "
        "Level error is the mean gap between a quantile's level and the share of targets under it.",
        ("rmse", "nll", "pinball", "quantile_error"),
    ),
    intervals=MetricTable(
        "Intervals",
        "With `--coverage {coverage:g}`, each row gets an interval. Coverage is how often it holds "
        "the target.",
        ("interval_coverage", "interval_width"),
    ),
    covers_with="intervals",
    calibration_gives="intervals",
)
