"""Putting a bundle on a device, and checking that it computes there what it did at export."""

import importlib.util
import io
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from edgeuq.arrays import DAMAGED_FILE, Array
from edgeuq.bundle import Bundle
from edgeuq.errors import (
    BundleError,
    DeviceError,
    EdgeuqError,
    OptionError,
    first_line,
    warn,
)
from edgeuq.runtime.devices.discovery import (
    PROVIDERS,
    Device,
    find_device,
    is_built_in,
    wheel_conflict,
)
from edgeuq.runtime.early_exit import StagedEngine
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.sessions import TOLERANCES
from edgeuq.spelling import is_offered, option

EXPECTED = "@outputs"  # the key of the stored outputs, beside the inputs' names

_CHECKED_TOKENS = 16


class LoadOptions(NamedTuple):
    """Each field is the argument of `edgeuq.load` with the same name."""

    device: str = "auto"
    threads: int | None = None
    max_batch_tokens: int | None = None
    early_exit: bool | None = False  # None leaves it to whoever knows the policy


def open_engine(bundle: Bundle, options: LoadOptions) -> Engine:
    """This holds the bundle, so that neither the engine nor its caller sees it change."""
    bundle.hold()
    counts = {"--threads": options.threads, "--max-batch-tokens": options.max_batch_tokens}
    for flag, count in counts.items():
        if count is not None and count < 1:
            raise OptionError(f"{option(flag)} must be at least 1, not {count}.")
    if options.early_exit and bundle.manifest.early_exit is None:
        raise OptionError(
            f"{bundle.name} has no exits, which {option('--early-exit')} needs. Add them with: "
            "edgeuq fit exits DATA --holdout NEW_ROWS"
        )
    device = options.device
    if device == "auto":
        device = "cpu"
        if is_built_in(PROVIDERS["cuda"]) and bundle.manifest.precision != "int8":
            try:
                return open_engine(bundle, options._replace(device="cuda"))
            except EdgeuqError as error:
                warn(f"Using the CPU. {error}")
        elif conflict := wheel_conflict():
            warn(f"Using the CPU. {conflict}")
        if bundle.manifest.fastest_on == "openvino" and importlib.util.find_spec("openvino"):
            try:
                return open_engine(bundle, options._replace(device="openvino"))
            except EdgeuqError as error:
                warn(f"Using the CPU. {error}")
    on_cuda = device.lower().partition(":")[0] in ("cuda", "tensorrt")
    if on_cuda and bundle.manifest.precision == "int8":
        raise DeviceError(
            f"{bundle.name} is int8, and CUDA has no kernel for its integer products, so it "
            f"would run on the CPU. Export with {option('--precision', 'fp16')} for a GPU, or use "
            f"{option('--device', 'cpu')}."
        )
    found = find_device(device)
    if bundle.manifest.precision == "fp16" and found.provider.exact:
        with (
            suppress(DeviceError) if found.is_processor else nullcontext()
        ):  # bf16 has fewer digits
            return _checked_engine(bundle, replace(found, is_exact=False), options)
    return _checked_engine(bundle, found, options)


def _checked_engine(bundle: Bundle, device: Device, options: LoadOptions) -> Engine:
    engine_class = StagedEngine if options.early_exit else Engine
    engine = engine_class(bundle, device, options.threads, options.max_batch_tokens)
    if bundle.manifest.precision == "int8" or device.kind != "cpu":
        self_check(engine)
    return engine


def self_check(engine: Engine) -> None:
    """Against the stored outputs. Other graphs meet the CPU's on their first call."""
    manifest = engine.bundle.manifest
    if manifest.self_check is None:
        return
    if engine.device.kind != "cpu" and engine.modality.lengths.pads:
        _check_padding(engine)
    path = engine.bundle.folder / manifest.self_check
    try:
        with np.load(io.BytesIO(engine.bundle.read(path.name)), allow_pickle=False) as stored:
            feed = {item.name: stored[item.name] for item in manifest.inputs}
            expected = stored[EXPECTED]
    except DAMAGED_FILE as error:
        raise BundleError(
            f"Cannot read {path}: {first_line(error)}. Check it with `edgeuq info --verify`."
        ) from error
    widths = [feed[i.name].shape[i.growing_axis] for i in manifest.inputs if i.growing_axis]
    tokens = engine.modality.lengths.tokens_in(max(widths, default=0))
    _compare(engine, feed, tokens, expected)
    engine.check_length = partial(_check_length, feed, tokens, expected)


def _check_padding(engine: Engine) -> None:
    """The stored row stands alone, and so would not show an operator that reads the padding."""
    tokens = engine.modality.lengths.clip(_CHECKED_TOKENS)
    rows = engine.prepare.made_up(4, tokens, np.random.default_rng(0))
    assert rows.lengths is not None
    shortest, feed = int(rows.lengths.argmin()), rows.feed(slice(None))
    together = engine.full_pass(feed, tokens)[shortest : shortest + 1]
    alone = engine.full_pass(rows.feed(np.array([shortest])), int(rows.lengths[shortest]))
    if _stray(engine, together, alone):
        raise DeviceError(
            f"On {engine.device}, a text's outputs from {engine.bundle.name} depend on the others "
            f"in its batch. Use {option('--device', 'cpu')}."
        )


def _stray(engine: Engine, found: Array, expected: Array) -> float:
    """The largest difference, or 0 if rounding explains it."""
    difference = float(np.abs(found - expected).max())
    allowed = TOLERANCES[engine.bundle.manifest.precision] * max(float(np.abs(expected).max()), 1)
    return 0.0 if difference <= allowed else difference


def _check_length(
    feed: dict[str, Array], stored_tokens: int, expected: Array, engine: Engine, tokens: int
) -> None:
    """Padding changes no output, but a GPU has other kernels for long texts, which may be wrong."""
    if engine.shapes is not None and engine.shapes.widens and tokens > stored_tokens:
        _compare(engine, engine.shapes.widened(feed, tokens), tokens, expected)


def _compare(engine: Engine, feed: dict[str, Array], tokens: int, expected: Array) -> None:
    if difference := _stray(engine, engine.full_pass(feed, tokens), expected):
        on_cpu = f" with {option('--device', 'cpu')}" if is_offered("--device") else ""
        length = f" at {tokens} tokens" if tokens else ""
        raise DeviceError(
            f"On {engine.device}, {engine.bundle.name} does not give the outputs stored at its "
            f"export: they differ by {difference:.3g}{length}. Check it with `edgeuq info "
            f"--verify`; if it is intact, use an fp32 bundle{on_cpu} on this machine."
        )
