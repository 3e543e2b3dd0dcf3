"""Working out how to feed a model of sound: its rate, its lengths and its layout."""

import bisect
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from edgeuq.errors import EdgeuqError
from edgeuq.export.assumptions import Assumption
from edgeuq.export.examples import EXAMPLE_ROWS, example_arrays
from edgeuq.export.modalities.audio_extractors import (
    check_against_extractor,
    filter_bank_graph,
    filter_bank_of,
    load_extractor,
)
from edgeuq.export.modalities.plan import (
    InputEvidence,
    InputExport,
    InputPlan,
    tensor_input,
    why_it_fails,
)
from edgeuq.export.preprocess_file import preprocess_fault, require_positive
from edgeuq.export.tracing.source_model import Argument, SourceModel
from edgeuq.export.tracing.torch_model import TorchModel
from edgeuq.graph.shapes import Probe
from edgeuq.modalities.audio.clips import clip_rows
from edgeuq.modalities.audio.waveforms import AudioPreprocessor, AudioSettings
from edgeuq.modalities.modality import MOST_VALUES, ModelInput
from edgeuq.spelling import option

_LONGEST_SECONDS = 30  # for a model with no limit of its own; attention's memory is quadratic
_TOKENS_A_SECOND = 100  # where a model does not say: few spectrograms have more frames
_TRIED_ROWS = 3  # two would pass for the channels of one stereo clip
_GRAPH_FILE = "filter-bank.onnx"


@dataclass(frozen=True, kw_only=True)
class AudioKeys:
    sample_rate: int | None = None
    seconds: float | None = None
    pad: bool | None = None
    normalize: bool | None = None

    def __post_init__(self) -> None:
        require_positive(self.sample_rate, self.seconds)


@dataclass(frozen=True)
class AudioPlan(InputPlan):
    settings: AudioSettings

    def generate(self, rows: int, tokens: int, seed: int, *, ragged: bool = False) -> Probe:
        tokens = self.within_limits(tokens)
        prepare = AudioPreprocessor(self.settings, self.inputs, {})
        prepared = prepare.made_up(rows, tokens, np.random.default_rng(seed))
        return Probe(rows, tokens, prepared.feed(slice(0, rows)))


def _claims(given: InputEvidence) -> bool:
    return bool({"sample_rate", "seconds"} & given.declared.values.keys()) or _is_pretrained(given)


def _is_pretrained(given: InputEvidence) -> bool:
    takes_sound = {"input_values", "input_features"}.intersection(given.argument_names)
    return bool(takes_sound) and given.source.config is not None


def _plan(given: InputEvidence) -> tuple[InputPlan, Any]:
    declared = given.declared.read(AudioKeys, "audio")
    _stop_skipping_layers(given.model)
    extractor = (
        load_extractor(given.source, declared.sample_rate) if _is_pretrained(given) else None
    )
    if extractor is None:
        plan = _waveform_plan(given, declared)
    elif hasattr(extractor, "num_mel_bins"):
        plan = _spectrogram_plan(given, declared, extractor)
    else:
        _refuse_contradictions(declared, extractor, extractor.do_normalize)
        known = {"sample_rate": extractor.sampling_rate, "normalize": extractor.do_normalize}
        plan = _waveform_plan(given, replace(declared, **known))
    if extractor is not None:
        check_against_extractor(extractor, plan.settings, plan.files.get(_GRAPH_FILE))
    return plan, _example_clips(given, plan)


def _stop_skipping_layers(model: SourceModel) -> None:
    """Dropout is found in one training pass, from which LayerDrop would hide random layers."""
    for module in model.module.modules() if isinstance(model, TorchModel) else ():
        for holder in (module, getattr(module, "config", None)):  # of the exporter's own copy
            if isinstance(getattr(holder, "layerdrop", None), float):
                cast(Any, holder).layerdrop = 0.0


def _refuse_contradictions(declared: AudioKeys, extractor: Any, normalizes: bool) -> None:
    for key, known in (("sample_rate", extractor.sampling_rate), ("normalize", normalizes)):
        if getattr(declared, key) not in (None, known):
            raise preprocess_fault(
                f'has another "{key}" than the model\'s feature extractor, whose is {known}',
                "Leave it out: clips of any rate are prepared as the extractor says",
            )
    if declared.pad and extractor.return_attention_mask:
        raise preprocess_fault(
            'has "pad", but this model was trained to pass over padding', "Leave it out"
        )


def _spectrogram_plan(given: InputEvidence, declared: AudioKeys, extractor: Any) -> AudioPlan:
    _refuse_contradictions(declared, extractor, normalizes=False)
    bank, rate = filter_bank_of(extractor), extractor.sampling_rate
    longest = bank.samples if declared.seconds is None else _samples(declared.seconds, rate)
    if not bank.window <= longest <= bank.samples:
        raise preprocess_fault(
            f'has "seconds" outside the {bank.window / rate:g} to {bank.samples / rate:g} that '
            "the model's spectrogram holds",
            "Leave it out",
        )
    settings = AudioSettings(
        sample_rate=rate,
        min_samples=longest if declared.pad else bank.window,
        max_samples=longest,
        filter_bank=bank,
        filter_bank_graph=_GRAPH_FILE,
    )
    plan = _in_its_layout(given.model, settings)
    return replace(plan, files={_GRAPH_FILE: filter_bank_graph(bank, rate)})


def _waveform_plan(given: InputEvidence, declared: AudioKeys) -> AudioPlan:
    if (rate := declared.sample_rate) is None:
        raise preprocess_fault('has no "sample_rate"', "Give the rate that the model takes, in Hz")
    fixed = _fixed_length(given)
    if declared.seconds is None:
        longest = fixed or min(_LONGEST_SECONDS * rate, MOST_VALUES)
    else:
        longest = _samples(declared.seconds, rate)
    # Transformers' models are run on each clip as it is, and others mostly on one length.
    pads = bool(fixed or (declared.seconds and not _is_pretrained(given)))
    pads = pads if declared.pad is None else declared.pad
    if declared.pad and not (fixed or declared.seconds):
        raise preprocess_fault('has "pad", but no length to pad to', 'Add "seconds"')
    settings = AudioSettings(
        sample_rate=rate,
        min_samples=longest,
        max_samples=longest,
        normalize=bool(declared.normalize),
    )
    if pads:
        plan = _in_its_layout(given.model, settings)
    else:
        step = getattr(given.source.config, "inputs_to_logits_ratio", rate // _TOKENS_A_SECOND)
        plan = _of_any_length(given.model, replace(settings, step=max(1, int(step))))
    return replace(plan, assumed=tuple(_assumptions(declared, plan.settings, bool(fixed))))


def _samples(seconds: float, rate: int) -> int:
    if not 1 <= seconds * rate <= MOST_VALUES:
        raise preprocess_fault(
            f"asks for clips of {seconds * rate:,.0f} samples", 'Check "seconds" and "sample_rate"'
        )
    return round(seconds * rate)


def _fixed_length(given: InputEvidence) -> int | None:
    """Of an ONNX file's input, where that has one length."""
    shape = given.model.arguments()[0].row_shape
    return None if not shape or None in shape else max(cast(tuple[int], shape))


def _assumptions(declared: AudioKeys, settings: AudioSettings, fixed: bool) -> Iterator[Assumption]:
    limit = settings.lengths.limit
    if declared.seconds is None and not fixed:
        what = f"each clip goes in at its own length, and is cut at {limit}"
        yield Assumption(what, keys='"seconds"')
    elif declared.pad is None and not fixed:
        what = "goes in at its own length" if settings.step else "ends in zeros"
        yield Assumption(f"a clip shorter than {limit} {what}", keys='"pad"')
    if declared.normalize is None:
        what = "samples go in as -1 to 1, at each clip's own loudness"
        yield Assumption(what, keys='"normalize"')


def _of_any_length(model: SourceModel, settings: AudioSettings) -> AudioPlan:
    """A convolution or a Fourier transform needs as many samples as its window is wide."""
    # Of no round length, so that a model which takes only those is found out.
    trial = min(settings.max_samples, 2 * settings.sample_rate + 1)
    inputs = _in_its_layout(model, _with_length(settings, trial)).inputs

    def runs(samples: int) -> bool:
        return (
            why_it_fails(model, AudioPlan(inputs, _with_length(settings, samples)), _TRIED_ROWS)
            is None
        )

    if failure := why_it_fails(model, AudioPlan(inputs, settings), rows=1):
        raise EdgeuqError(
            f"The model does not run on a clip of {settings.lengths.limit}: {failure}. Give the "
            f'"seconds" that it takes in {option("--preprocess")}.'
        )
    shortest = bisect.bisect_left(range(trial), True, lo=1, key=runs)
    return AudioPlan(inputs, replace(settings, min_samples=shortest))


def _with_length(settings: AudioSettings, samples: int) -> AudioSettings:
    return replace(settings, min_samples=samples, max_samples=samples)


def _in_its_layout(model: SourceModel, settings: AudioSettings) -> AudioPlan:
    failures = []
    for shape in settings.layouts():
        plan = AudioPlan(_inputs(model.arguments(), shape, settings), settings)
        if (failure := why_it_fails(model, plan, _TRIED_ROWS)) is None:
            return plan
        failures.append(failure)
    remedy = (
        f'It must take a batch of waveforms; give their "seconds" in {option("--preprocess")}.'
        if settings.filter_bank is None
        else "Check that its feature extractor is its own."
    )
    raise EdgeuqError(
        f"The model does not run on mono clips of {settings.max_samples:,} samples: "
        f"{failures[0]}. {remedy}"
    )


def _inputs(
    arguments: Sequence[Argument], shape: tuple[Any, ...], settings: AudioSettings
) -> tuple[ModelInput, ...]:
    """A mask that the model can do without is left out, since no clip is padded to another."""
    first, *others = arguments
    inputs = [replace(tensor_input(first, (), "float32"), shape=shape)]
    if np.dtype(inputs[0].dtype).kind != "f":
        raise EdgeuqError(f"The input {first.name!r} is {first.dtype}. Give a model of floats.")
    for each in (each for each in others if each.required):
        if "mask" not in each.name.lower() or len(inputs) > 1 or settings.filter_bank:
            raise EdgeuqError(
                f"The model needs {each.name!r}, which cannot be made from a clip. Give it a "
                "default, or wrap the model so that it takes waveforms alone."
            )
        mask = tensor_input(each, (), "int64")
        inputs.append(replace(mask, role="sample_mask", shape=settings.layouts()[0]))
    return tuple(inputs)


def _example_clips(given: InputEvidence, plan: AudioPlan) -> Any:
    """An example's arrays are waveforms, at the model's rate unless `reading` gives another."""
    example = given.example
    if example is None:
        return None
    if isinstance(example, str | os.PathLike):
        if (arrays := example_arrays(example)) is None:
            return given.example_rows(plan)
        example = next(iter(arrays.values()), [])
    rate = given.reading.sample_rate or plan.settings.sample_rate
    return clip_rows(example, replace(given.reading, sample_rate=rate))[:EXAMPLE_ROWS]


EXPORT = InputExport(AudioKeys, _claims, _plan)
