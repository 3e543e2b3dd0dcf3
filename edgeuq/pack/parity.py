"""Checking the bytes of a packed file against `score`.

Two graphs round differently, and a steep calibrator or a threshold magnifies that. So `score`'s
samples are nudged by as much as rounding could move them, and each field may differ by as much as
those nudges move it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import BadRowError, EdgeuqError, first_line
from edgeuq.modalities.modality import Prepared
from edgeuq.pack.tasks import NODES_OF_KIND
from edgeuq.runtime.devices.discovery import onnxruntime
from edgeuq.runtime.early_exit import EveryExitEngine, StagedEngine
from edgeuq.runtime.plan import ScorePlan
from edgeuq.spelling import option
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.exits import EXIT
from edgeuq.uncertainty.limits import REASONS, Deferral
from edgeuq.uncertainty.novelty import INPUT
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.summary import Draws

_NUDGE = {"fp32": 3e-5, "int8": 2e-3, "fp16": 2e-2}  # as a share of the largest sample
_NUDGES = 12
_STEEPEST = 10  # how many times a nudge may show in an exit's margin, or in its novelty
_RELATIVE, _ABSOLUTE = 2e-5, 2e-6  # for the fields' own float32 arithmetic
_LARGEST = 1e37  # a std beyond this may be infinite in float32
_PROBE_SIZES = ((1, 3), (3, 37), (16, 12), (1, 1024))  # rows and tokens
_PROBE_BUDGET = 2**14  # in tokens, as a batch's: the packed graph takes all its draws at once


def check_against_score(content: bytes, plan: ScorePlan) -> tuple[int, float]:
    """How many rows were compared, and the largest difference in a probability or a value."""
    session = _open(content)
    main = "probabilities" if hasattr(plan.no_scores(), "probabilities") else "prediction"
    rows, largest = 0, 0.0
    for batch, draws in _scored_probes(plan):
        size = f"a batch of {batch.count}"
        size += "" if batch.lengths is None else f" with {batch.lengths.max()} tokens"
        expected = _fields(draws, plan)
        try:
            outputs = session.run(list(expected), batch.feed(slice(0, batch.count)))
        except Exception as error:
            raise _refusal(f"it fails on {size} ({first_line(error)})") from error
        found = dict(zip(expected, map(_as_numbers, outputs), strict=True))
        if EXIT in found and (found[EXIT] != expected[EXIT]).any():
            # Such a row has another exit's answer in every field.
            either_way = _is_at_a_threshold(batch, plan)
            for name, values in found.items():
                values[either_way] = expected[name][either_way]
        for name, allowed in _allowances(draws, expected, plan).items():
            same_shape = found[name].shape == expected[name].shape
            difference = np.abs(found[name] - expected[name]) if same_shape else np.array(np.nan)
            if not (difference <= allowed).all():
                raise _refusal(f"`{name}` differs from score by {difference.max():.2g} on {size}")
        rows += batch.count
        largest = max(largest, float(np.abs(found[main] - expected[main]).max()))
    return rows, largest


def _is_at_a_threshold(batch: Prepared, plan: ScorePlan) -> Array:
    """The rows that rounding could send to another exit."""
    staged, manifest = plan.engine, plan.bundle.manifest
    assert isinstance(staged, StagedEngine)
    engine, nudge = EveryExitEngine(plan.bundle, staged.device), _NUDGE[manifest.precision]
    fits = [staged.novelty.by_exit[str(each.block)] for each in staged.plan.exits if staged.novelty]
    margins = [each.margin for each in staged.plan.exits]
    wanted = (*margins, *(name for fit in fits for name in fit.reads))
    views = engine.draw(batch, (engine.method(Sampling()),), wanted)[0].views
    gaps = [views[name] / staged.plan.threshold - 1 for name in margins]
    gaps += [fit.novelty(views) - staged.novelty.gate for fit in fits if staged.novelty]
    return np.asarray(np.abs(gaps).min(axis=0) <= _STEEPEST * nudge)


def _open(content: bytes) -> Any:
    try:
        # Not a `Session`, which sets options: this is how the file's readers will open it.
        return onnxruntime().InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise _refusal(f"ONNX Runtime cannot load it ({first_line(error)})") from error


def _scored_probes(plan: ScorePlan) -> list[tuple[Prepared, Draws]]:
    for positive in (False, True):
        try:
            return [
                (batch, plan.engine.draw(batch, (plan.method,), plan.views)[0])
                for batch in _probes(plan, positive)
            ]
        except BadRowError:
            continue
    raise EdgeuqError(
        "Cannot pack a model whose output is not finite on made-up rows, since the file could not "
        'be checked. Export it with the "mean" and "std" of its features in '
        f"{option('--preprocess')}."
    )


def _probes(plan: ScorePlan, positive: bool) -> Iterator[Prepared]:
    engine, rng = plan.engine, np.random.default_rng(0)

    def cost(tokens: int) -> float:
        return sum(run.size(tokens) for run in plan.method.runs)

    for rows, tokens in _PROBE_SIZES:
        while tokens > 3 and cost(tokens) > _PROBE_BUDGET:
            tokens //= 2
        rows = min(rows, max(2, int(_PROBE_BUDGET / cost(tokens))))
        yield engine.prepare.made_up(rows, engine.modality.lengths.clip(tokens), rng, positive)


def _fields(draws: Draws, plan: ScorePlan) -> dict[str, Array]:
    fields = plan.summarise(draws).fields()
    if fields["prediction"].dtype.kind == "U":
        fields["prediction"] = (fields["prediction"][:, None] == plan.labels).argmax(axis=1)
    if plan.deferral:
        fields["defer_reason"] = np.array(list(map(REASONS.index, fields["defer_reason"])))
    return {name: _as_numbers(values) for name, values in fields.items()}


def _as_numbers(values: Array) -> Array:
    return values.astype(np.float64).clip(-_LARGEST, _LARGEST)


def _allowances(draws: Draws, expected: dict[str, Array], plan: ScorePlan) -> dict[str, Array]:
    output, manifest = plan.method.head.output, plan.bundle.manifest
    nudged = [_fields(each, plan) for each in _nudged(draws, _NUDGE[manifest.precision])]
    allowances, like = {}, plan.no_scores()
    for name, values in expected.items():
        moved = np.max([np.abs(fields[name] - values) for fields in nudged], axis=0)
        if getattr(like, name).dtype.kind != "f":
            allowances[name] = np.where(moved > 0, np.inf, 0)
        else:
            unit = np.add(output.target_std, np.abs(output.target_mean))
            unit = unit if values.ndim > 1 else unit.max()
            allowances[name] = 2 * moved + _RELATIVE * np.abs(values) + _ABSOLUTE * unit
    if plan.deferral:
        near = _near_a_threshold(plan.deferral, plan.cover, expected, allowances)
        allowances["defer"][near] = allowances["defer_reason"][near] = np.inf
    if plan.cover and "set" in expected:
        allowances["set"][NODES_OF_KIND[output.kind].unresolved(expected, plan.cover)] = np.inf
    return allowances


def _near_a_threshold(
    deferral: Deferral,
    cover: Cover | None,
    expected: dict[str, Array],
    allowances: dict[str, Array],
) -> Array:
    near = np.zeros(len(expected["defer"]), bool)
    thresholds = {"novelty": deferral.novel_above, "uncertainty": deferral.uncertain_above}
    for name, threshold in thresholds.items():
        if threshold is not None:
            near |= np.abs(expected[name] - threshold) <= allowances[name]
    if cover and cover.widest is not None:
        off = np.abs(expected["upper"] - expected["lower"] - cover.widest.squeeze())
        near |= (
            (off <= allowances["upper"] + allowances["lower"]).reshape(len(near), -1).any(axis=1)
        )
    for label, floor in deferral.miss_floors.items():
        distances = np.abs(expected["probabilities"][:, label] - floor)
        near |= distances <= allowances["probabilities"][:, label]
    return near


def _nudged(draws: Draws, share: float) -> Iterator[Draws]:
    """In opposite pairs. Some move a row's samples together, as an encoder's rounding does."""
    rng = np.random.default_rng(0)

    def step(values: Array, shape: tuple[int, ...]) -> Array:
        return np.asarray(share * float(np.abs(values).max()) * rng.uniform(-1, 1, shape))

    rows, k, width = draws.samples.shape
    for pair in range(_NUDGES):
        samples = step(draws.samples, (rows, k if pair % 2 else 1, width))
        views = {name: step(view, view.shape) for name, view in draws.views.items() if name != EXIT}
        if INPUT in views:  # which no encoder has rounded, and whose statistics differ in size
            views[INPUT] = _RELATIVE * draws.views[INPUT] * rng.uniform(-1, 1, views[INPUT].shape)
        for sign in (1, -1):
            yield Draws(
                draws.samples + sign * samples,
                draws.noise_free + sign * samples[:, 0],
                draws.views | {n: draws.views[n] + sign * each for n, each in views.items()},
            )


def _refusal(cause: str) -> EdgeuqError:
    return EdgeuqError(
        f"The packed file failed its check, so nothing was written: {cause}. Check the bundle with "
        "`edgeuq info --verify`; if it is intact, pack an fp32 bundle or another method."
    )
