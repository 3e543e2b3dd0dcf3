"""The calibrator for logits: an increasing curve over each logit's gap below the largest.

The curve is piecewise linear, stored as [2, pieces]: the gap at which each piece starts, and its
slope. One piece of slope 1 / T is temperature scaling. Any curve keeps the order of the classes.

A fit takes logits [rows, K, classes]. The loss is the NLL of the mean of the K softmaxes.
"""

import math

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.distributions import as_float64

MAX_TEMPERATURE = 20.0  # and its inverse is the least
FREE_SLOPE = 2.0  # past this, the samples of a row may be made into mere votes
_FEW_CLASSES = 16
# The precisions of a Gaussian prior on log(1 / T). Rows with few mistakes would drive T to 0, and
# a model that is made too sure loses far more than one that is made too modest.
_SHARPER, _SOFTER = 4.0, 1.0
_STIFFNESS = 0.5  # the precision of a Gaussian prior on each slope, in units of 1 / T
# A bound on the logits that one fit reads. A larger K is represented by its first samples.
_FIT_VALUES = 2**22
_VALUES_AT_ONCE = 2**18  # a fit takes several float64 copies of them for each piece


def gaps_below_top(logits: Array) -> Array:
    gaps = as_float64(logits)
    np.subtract(np.maximum.reduce(gaps, axis=-1, keepdims=True), gaps, out=gaps)
    return gaps


def piece_lengths(gaps: Array, starts: Array) -> Array:
    """How much of each gap lies within each piece: [pieces, *gaps.shape]."""
    lengths: Array = np.maximum(gaps - starts.reshape(-1, *(1,) * gaps.ndim), 0)
    lengths[:-1] -= lengths[1:]
    return lengths


def apply_curve(logits: Array, curve: Array) -> Array:
    """Calibrated logits, of which the largest is 0."""
    gaps = gaps_below_top(logits)
    starts, slopes = curve.tolist()
    calibrated: Array = gaps * -slopes[0]
    for start, before, after in zip(starts[1:], slopes, slopes[1:], strict=False):
        calibrated += np.maximum(gaps - start, 0) * (before - after)
    return calibrated


def apply_curve_to_few(
    logits: list[float], starts: list[float], slopes: list[float]
) -> list[float]:
    top = max(logits)
    calibrated = [(each - top) * slopes[0] for each in logits]
    for piece in range(1, len(starts)):
        bend, start = slopes[piece - 1] - slopes[piece], starts[piece]
        for at, each in enumerate(logits):
            if top - each > start:
                calibrated[at] += (top - each - start) * bend
    return calibrated


def is_curve(curve: Array) -> bool:
    if curve.ndim != 2 or len(curve) != 2 or not curve.size:
        return False
    starts, slopes = curve
    return bool(starts[0] == 0 and (np.diff(starts) > 0).all() and (slopes > 0).all())


def laid_out(logits: Array) -> Array:
    """The same values. NumPy is slow to sum over a short innermost axis."""
    if logits.shape[2] > _FEW_CLASSES:
        return logits
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(logits, 2, 0)), 0, 2)


def slope_prior(slope: float) -> tuple[float, float, float]:
    """The penalty on 1 / T, its derivative, and a curvature that is never negative."""
    precision, log = _SHARPER if slope > 1 else _SOFTER, math.log(slope)
    return precision * log**2 / 2, precision * log / slope, precision / slope**2


def fit_curve(logits: Array, labels: Array, pieces: int) -> Array:
    """With one piece, a temperature. More pieces start at quantiles of the runner-up's gap."""
    logits = laid_out(logits)
    parts, whole = _parts(logits), np.zeros(1)
    slope = _descend(logits, labels, whole, np.ones(1), 0)
    margins = np.concatenate(
        [np.partition(gaps_below_top(logits[part]), 1, axis=2)[:, :, 1].copy() for part in parts]
    )
    if logits.shape[1] > 1 and slope[0] > FREE_SLOPE:
        logits, labels = _with_a_miss(logits, labels, float(np.median(margins)))
        slope = np.maximum(_descend(logits, labels, whole, np.ones(1), 0), FREE_SLOPE)
    starts = np.unique(np.append(0, np.quantile(margins, np.arange(1, pieces) / pieces)))
    if len(starts) == 1:
        return np.array([starts, slope])
    # A piece in which no row is wrong would grow ever steeper, but for a pull toward 1 / T.
    stiffness = _STIFFNESS / slope[0] ** 2
    slopes = _descend(logits, labels, starts, slope.repeat(len(starts)), stiffness)
    return np.array([starts, slopes])


def _with_a_miss(logits: Array, labels: Array, margin: float) -> tuple[Array, Array]:
    """With one more row, which every sample gets wrong by `margin`.

    As T falls, K softmaxes become votes. If each tuning row's label has a vote, the loss never
    rises, though the first new row without one would be given no chance at all.
    """
    missed = np.full((1, *logits.shape[1:]), -margin, logits.dtype)
    missed[..., 0] = 0
    return np.concatenate([logits, missed]), np.append(labels, 1)


def _descend(logits: Array, labels: Array, starts: Array, start: Array, stiffness: float) -> Array:
    """Newton's method within the bounds. It takes only steps that lower the penalised loss.

    `stiffness` pulls several slopes toward `start`. A lone one has the prior of a temperature.
    """

    def objective(slopes: Array) -> float:
        loss = _total_loss(logits, labels, starts, slopes)
        loss += 0 if stiffness else slope_prior(slopes[0])[0]
        return float(loss + stiffness / 2 * np.square(slopes - start).sum())

    slopes, least = start, objective(start)
    for _ in range(100):
        gradient, curvature = np.zeros_like(slopes), np.zeros((len(slopes), len(slopes)))
        for part in _parts(logits):
            lengths = piece_lengths(gaps_below_top(logits[part]), starts)
            its_gradient, its_curvature = _derivatives(lengths, labels[part], slopes)
            gradient += its_gradient
            curvature += its_curvature
        _, pull, bend = (0, 0, 0) if stiffness else slope_prior(slopes[0])
        gradient += stiffness * (slopes - start) + pull
        curvature += (stiffness + bend) * np.eye(len(slopes))
        free = np.where(gradient > 0, slopes > 1 / MAX_TEMPERATURE, slopes < MAX_TEMPERATURE)
        step = np.zeros_like(slopes)
        step[free] = np.linalg.solve(curvature[free][:, free], gradient[free])
        if step @ gradient < 1e-6:
            break
        step /= max(1, np.abs(step).max() / MAX_TEMPERATURE)
        for halvings in range(30):
            trial = np.clip(slopes - step / 2**halvings, 1 / MAX_TEMPERATURE, MAX_TEMPERATURE)
            if (value := objective(trial)) < least:
                break
        else:
            break
        slopes, least = trial, value
    return slopes


def _derivatives(lengths: Array, labels: Array, slopes: Array) -> tuple[Array, Array]:
    """The loss's gradient, and its Hessian with each sample's share of the likelihood held."""
    logits = np.einsum("p,prkc->rkc", -slopes, lengths)
    probabilities = np.exp(logits)
    totals = probabilities.sum(axis=2)
    probabilities /= totals[:, :, None]
    of_label = _of_label(logits, labels) - np.log(totals)
    shares = np.exp(of_label - np.logaddexp.reduce(of_label, axis=1, keepdims=True))
    means = np.einsum("prkc,rkc->prk", lengths, probabilities)
    gradient = np.einsum("rk,prk->p", shares, _of_label(lengths, labels) - means)
    place = 0 if logits.shape[2] <= _FEW_CLASSES else 2  # of the classes in memory, to copy nothing
    flat = np.moveaxis(lengths, 3, 1 + place).reshape(len(slopes), -1)
    weights = np.moveaxis(probabilities * shares[:, :, None], 2, place).ravel()
    return gradient, (flat * weights) @ flat.T - np.einsum("prk,qrk->pq", means * shares, means)


def _total_loss(logits: Array, labels: Array, starts: Array, slopes: Array) -> float:
    curve = np.array([starts, slopes])
    return float(
        sum(row_losses(apply_curve(logits[at], curve), labels[at]).sum() for at in _parts(logits))
    )


def row_losses(logits: Array, labels: Array) -> Array:
    """Each row's NLL, from logits of which the largest is 0."""
    of_label = _of_label(logits, labels) - np.log(np.exp(logits).sum(axis=2))
    losses: Array = np.log(logits.shape[1]) - np.logaddexp.reduce(of_label, axis=1)
    return losses


def _of_label(values: Array, labels: Array) -> Array:
    """From [..., rows, K, classes] to [..., rows, K]."""
    index = labels.reshape(*(1,) * (values.ndim - 3), -1, 1, 1)
    return np.take_along_axis(values, index, axis=-1)[..., 0]


def first_samples(logits: Array, rows: int, values: int = _FIT_VALUES) -> Array:
    """As many as a fit on that many rows reads."""
    return logits[:, : max(1, values // (rows * logits.shape[2]))]


def _parts(logits: Array) -> list[slice]:
    step = max(1, _VALUES_AT_ONCE // logits[0].size)
    return [slice(start, start + step) for start in range(0, len(logits), step)]
