"""Checking a written bundle against its source, through the runtime that will score it."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError, first_line
from edgeuq.export.modalities.plan import InputPlan
from edgeuq.export.tasks.plan import OutputPlan
from edgeuq.export.tracing.source_model import Feed
from edgeuq.graph.shapes import Probe
from edgeuq.runtime.engine import Engine
from edgeuq.spelling import option
from edgeuq.uncertainty.samplers import SAMPLERS, Sampling

# As a share of the largest output: float32 rounding through a deep model stays ten times below.
TOLERANCE = 2e-4
_LONGEST_CHECK = 1024
_FAR = 1000
_MASKED = Sampling("mc", k=2)
_FIXED_SIZE = "A size may be fixed in its graph, or its forward may branch on a size or a value."

MaskedReference = Callable[[Feed, Mapping[str, Array]], Array]


def run_bundle(engine: Engine, probe: Probe, sampling: Sampling = Sampling()) -> Array:  # noqa: B008
    """[rows, draws, outputs], with the noise-free draw first."""
    values = engine.encode(probe.feed)
    return engine.sample(values, engine.method(sampling), probe.tokens, probe.rows)


def parity_error(
    engine: Engine, reference: Callable[[Feed], Array], inputs: InputPlan, outputs: OutputPlan
) -> float:
    """The largest difference with dropout off, at sizes other than the traced one."""
    results = []
    for probe in _cases(inputs):
        try:
            expected = reference(probe.feed).reshape(probe.rows, -1)
        except Exception as error:
            raise EdgeuqError(
                f"The source model fails on {_size(probe)}: {first_line(error)}. If it takes "
                f'fewer tokens, give "max_tokens" in {option("--preprocess")}; it must take any '
                "number of rows."
            ) from error
        try:
            found = outputs.as_source(run_bundle(engine, probe)[:, 0])
        except EdgeuqError as error:
            cause = first_line(error.__cause__ or error)
            raise refusal(f"it fails on {_size(probe)} ({cause})", _FIXED_SIZE) from error
        results.append((f"{_size(probe)}, with dropout off", found, expected))
    _check_rows_alone(engine, inputs)
    return _largest_difference(results, _FIXED_SIZE)


def mask_parity_error(
    engine: Engine,
    reference: MaskedReference,
    inputs: InputPlan,
    outputs: OutputPlan,
    batch_axes: Mapping[str, int],
) -> float:
    """The largest difference when the source is given the head's own masks."""
    probe = inputs.generate(3, 13, 20, ragged=inputs.modality.lengths.pads)
    found = outputs.as_source(run_bundle(engine, probe, _MASKED))
    (graph,) = engine.bundle.manifest.heads["mc"].graphs
    streams = {
        noise.key: SAMPLERS["dropout"].draws(noise, noise.sizes(probe.tokens), _MASKED)
        for noise in graph.noise
    }
    results = []
    for draw in range(1 + _MASKED.k):
        masks = {key: np.expand_dims(next(each), batch_axes[key]) for key, each in streams.items()}
        if draw:
            expected = reference(probe.feed, masks).reshape(probe.rows, -1)
            results.append((f"{_size(probe)}, with given masks", found[:, draw], expected))
    return _largest_difference(results, f"Choose other sites with {option('--sample')}.")


def _cases(inputs: InputPlan) -> Iterator[Probe]:
    yield inputs.generate(1, 3, 10)
    yield inputs.generate(3, 37, 11, ragged=inputs.modality.lengths.pads)
    yield inputs.generate(7, 9, 12, ragged=inputs.modality.lengths.pads)
    if inputs.modality.lengths.most:
        yield inputs.generate(1, _LONGEST_CHECK, 13)


def _check_rows_alone(engine: Engine, inputs: InputPlan) -> None:
    """Among rows like it, and as a faint row beside a strong one: a floor or a scale that is
    taken from the whole batch shows only then."""
    probe = inputs.generate(2, 9, 14)
    values = [item.name for item in inputs.inputs if item.role == "values"]
    for first, second in ((1, 1), (1, _FAR), (1 / _FAR, _FAR), (1, 0)):
        feed = dict(probe.feed)
        for name in values:
            feed[name] = np.stack([_scaled(feed[name][0], first), _scaled(feed[name][1], second)])
        alone = Probe(1, probe.tokens, {name: array[:1] for name, array in feed.items()})
        expected = run_bundle(engine, alone)
        if first == 1 or np.isfinite(expected).all():
            found = run_bundle(engine, Probe(2, probe.tokens, feed))[:1]
            _largest_difference(
                [("a row alone and in a batch", found, expected)],
                "The model mixes the rows of a batch, or draws random numbers; a row's result "
                "must depend on that row alone. Take any maximum or mean within each row, as "
                "torchaudio's decibels do once the input is [batch, 1, samples].",
            )
        if not values:
            return


def _scaled(row: Array, factor: float) -> Array:
    """Whole numbers may be categories, so they stay, unless they are pixels."""
    if row.dtype == np.uint8 and row.ndim > 1:
        return np.asarray(np.clip(row * float(factor) + (factor > 1) * 255, 0, 255), np.uint8)
    return np.where(row % 1 != 0, row * factor, row).astype(row.dtype)


def _largest_difference(results: list[tuple[str, Array, Array]], remedy: str) -> float:
    if not all(np.isfinite(expected).all() for _, _, expected in results):
        raise EdgeuqError(
            "The source model's output is not finite on made-up inputs. Check its weights, or add "
            f"{option('--example')} with real rows."
        )
    allowed = 1e-6 + TOLERANCE * max(float(np.abs(expected).max()) for _, _, expected in results)
    differences = []
    for case, found, expected in results:
        same_shape = found.shape == expected.shape
        differences.append(float(np.abs(found - expected).max()) if same_shape else np.inf)
        if not differences[-1] <= allowed:
            raise refusal(f"the outputs differ by {differences[-1]:.2g} for {case}", remedy)
    return max(differences)


def preprocessing_differs(step: str, origin: str, case: str, remedy: str) -> EdgeuqError:
    return refusal(f"its {step} differs from that of {origin}, on {case}", remedy)


def refusal(cause: str, remedy: str) -> EdgeuqError:
    return EdgeuqError(f"The export failed its check, so no bundle was written: {cause}. {remedy}")


def _size(probe: Probe) -> str:
    rows = "1 row" if probe.rows == 1 else f"{probe.rows} rows"
    return f"{rows} of {probe.tokens} tokens" if probe.tokens else rows
