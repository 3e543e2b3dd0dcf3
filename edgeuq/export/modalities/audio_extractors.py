"""A Transformers feature extractor: its settings, its filter bank as a graph, and their check.

It stays apart from the model's graphs, so that no reduced precision reaches it.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError
from edgeuq.export.sources.libraries import explained, quiet_transformers
from edgeuq.export.sources.source import Source
from edgeuq.graph.edit import IR_VERSION, OPSET, Builder
from edgeuq.modalities.audio.filter_bank import LEAST_ENERGY, FilterBank
from edgeuq.modalities.audio.waveforms import AudioPreprocessor, AudioSettings, made_up_clip
from edgeuq.runtime.devices.discovery import onnxruntime
from edgeuq.spelling import option

_INPUT, _OUTPUT = "waveform", "input_values"

_REPRODUCED = ("Wav2Vec2FeatureExtractor", "ASTFeatureExtractor")
# A log of energies that were summed in float32, as torchaudio's and a graph's are, rounds most.
_OF_SAMPLES, _OF_LOGS = 1e-5, 5e-3


def filter_bank_graph(bank: FilterBank, rate: int) -> bytes:
    """From [batch, samples], of at least one window, to [batch, frames, bands]."""
    waveform = ir.val(_INPUT, ir.DataType.FLOAT, ["batch", "samples"])
    graph = ir.Graph([waveform], [], nodes=[], opset_imports={"": OPSET}, name="filter_bank")
    build = Builder(graph)
    # Each sample's share in each bin. The real parts come first, and both feed the same bands.
    responses = bank.spectra(np.eye(bank.window)).T
    kernels = np.concatenate([responses.real, responses.imag])[:, None].astype(np.float32)
    triangles = np.tile(bank.triangles(rate).T, (2, 1)).astype(np.float32)

    used = build("Unsqueeze", build("Slice", waveform, [0], [bank.samples], [1]), [1])
    parts = build("Transpose", build("Conv", used, kernels, strides=[bank.hop]), perm=[0, 2, 1])
    energies = build("MatMul", build("Mul", parts, parts), triangles)
    logs = build("Log", build("Max", energies, np.float32(LEAST_ENERGY)))
    filled = build(
        "Slice", build("Pad", logs, [0, 0, 0, 0, bank.frames, 0]), [0], [bank.frames], [1]
    )
    result = build("Div", build("Sub", filled, np.float32(bank.mean)), np.float32(bank.std))
    result.name, result.dtype = _OUTPUT, ir.DataType.FLOAT
    result.shape = ir.Shape(["batch", bank.frames, bank.bands])
    graph.outputs.append(result)
    content: bytes = ir.to_proto(ir.Model(graph, ir_version=IR_VERSION)).SerializeToString()
    return content


def open_graph(content: bytes) -> Callable[[Array], Array]:
    """As a function of one clip, and with no options, as a reader would open it."""
    session = onnxruntime().InferenceSession(content, providers=["CPUExecutionProvider"])
    return lambda clip: session.run([_OUTPUT], {_INPUT: clip[None]})[0][0]


def load_extractor(source: Source, declared_rate: int | None) -> Any:
    """None for a model of waveforms that has none, if the user gives its rate instead."""
    takes_waveforms = hasattr(source.config, "conv_stride")
    remedy = "Save it beside the model, with the extractor's save_pretrained"
    if takes_waveforms:
        remedy += f', or give "sample_rate" and "normalize" in {option("--preprocess")}'
    try:
        failure = f"Cannot load the feature extractor of {source.description}"
        with quiet_transformers(), explained(failure, f"{remedy}."):
            from transformers import AutoFeatureExtractor

            if source.assets is None:
                raise ValueError("the model does not say where it is")
            extractor = AutoFeatureExtractor.from_pretrained(source.assets, trust_remote_code=False)
    except EdgeuqError:
        if takes_waveforms and declared_rate:
            return None
        raise
    if type(extractor).__name__ not in _REPRODUCED:
        raise EdgeuqError(
            f"{source.description} needs {type(extractor).__name__}, which is not reproduced "
            f"here; those of wav2vec2 and AST are. {_wrap_it()}"
        )
    return extractor


def filter_bank_of(extractor: Any) -> FilterBank:
    # With torchaudio its frames are 25 ms every 10, and without they are those of 16 kHz.
    rate = 16000 if hasattr(extractor, "window") else extractor.sampling_rate
    bank = FilterBank(
        window=rate // 40,
        hop=rate // 100,
        bands=extractor.num_mel_bins,
        frames=extractor.max_length,
    )
    if not extractor.do_normalize:
        return bank
    return replace(bank, mean=float(extractor.mean), std=2.0 * extractor.std)


def check_against_extractor(extractor: Any, settings: AudioSettings, graph: bytes | None) -> None:
    """Raw clips go through both, first without the scaling, so that a difference has a place."""
    unscaled = copy.copy(extractor)
    unscaled.do_normalize = False
    bank = settings.filter_bank
    plain = replace(settings, normalize=False, filter_bank=bank and replace(bank, mean=0, std=1))
    steps: list[tuple[str, Any, Callable[[Array], Array]]] = [
        ("the filter bank" if bank else "the samples", unscaled, _features(plain)),
        ("the normalisation", extractor, _features(settings)),
    ]
    if graph is not None:
        steps.append(("the filter bank's graph", extractor, open_graph(graph)))
    for step, theirs, ours in steps:
        for clip in _clips(settings):
            expected, found = _extracted(theirs, clip, settings), ours(clip)
            if found.shape != expected.shape:
                shapes = f"{list(found.shape)} against {list(expected.shape)}"
                raise _refusal(extractor, "the cutting and padding", shapes, clip)
            if not (difference := np.abs(found - expected).max()) <= (
                _OF_LOGS if bank else _OF_SAMPLES
            ):
                raise _refusal(extractor, step, f"by {difference:.2g}", clip)


def _features(settings: AudioSettings) -> Callable[[Array], Array]:
    return AudioPreprocessor(settings, (), {}).features


def _clips(settings: AudioSettings) -> Iterator[Array]:
    """The shortest, one that is off centre, silence, and the longest."""
    rng, fewest, most = np.random.default_rng(0), settings.min_samples, settings.max_samples
    yield made_up_clip(fewest, rng)
    yield made_up_clip((3 * fewest + most) // 4, rng) + np.float32(0.05)
    yield np.zeros(min(2 * fewest, most), np.float32)
    yield made_up_clip(most, rng)
    if fewest == most and settings.filter_bank is None:
        yield made_up_clip(most // 2 + 1, rng)


def _extracted(extractor: Any, clip: Array, settings: AudioSettings) -> Array:
    pads = len(clip) < settings.min_samples
    padding = {"padding": "max_length", "max_length": settings.min_samples} if pads else {}
    with explained(f"{type(extractor).__name__} fails on a clip", "Check its settings."):
        made = extractor(clip, sampling_rate=settings.sample_rate, return_tensors="np", **padding)
    return np.asarray(made["input_values"][0])


def _refusal(extractor: Any, step: str, how: str, clip: Array) -> EdgeuqError:
    return EdgeuqError(
        f"The export failed its check, so no bundle was written: on a clip of {len(clip):,} "
        f"samples, it differs from {type(extractor).__name__} in {step} ({how}). {_wrap_it()}"
    )


def _wrap_it() -> str:
    return (
        "Wrap the model in a module that computes its features from a waveform, and give its "
        f'"sample_rate" and "seconds" in {option("--preprocess")}.'
    )
