"""A row is a clip of sound."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from edgeuq.modalities.audio.clips import USUAL_COLUMNS, Clip, clip_rows
from edgeuq.modalities.audio.waveforms import AudioPreprocessor, AudioSettings, made_up_clip
from edgeuq.modalities.files import FileReader
from edgeuq.modalities.modality import Lengths, Locate, ModelInput
from edgeuq.modalities.tensors import made_up_shape
from edgeuq.tables import Inputs, ReadOptions
from edgeuq.tables.windows import Window

__all__ = ["Audio", "AudioSettings"]

_SUFFIXES = ".aif .aifc .aiff .au .caf .flac .mp3 .oga .ogg .opus .w64 .wav .wave".split()
_SUFFIXES += ".aac .amr .m4a .webm .wma".split()  # each is a bad row, and so is not lost in silence
_TIMED_SECONDS = 2  # for a model that takes any length


@dataclass(frozen=True)
class Audio:
    settings: AudioSettings
    inputs: Sequence[ModelInput]

    suffixes: ClassVar[Mapping[str, str]] = dict.fromkeys(_SUFFIXES, "audio")
    own_options: ClassVar[Collection[str]] = ("sample_rate",)
    # A bad clip is only found among its neighbours, which are then decoded again without it.
    rows_at_once: ClassVar[int] = 32
    rows_per_parcel: ClassVar[int] = rows_at_once

    @property
    def reader(self) -> FileReader:
        window = Window(self.settings.max_samples, rate=self.settings.sample_rate)
        return FileReader("audio clip", self.suffixes, USUAL_COLUMNS, window)

    @property
    def lengths(self) -> Lengths:
        return self.settings.lengths

    @property
    def files(self) -> dict[str, str]:
        graph = self.settings.filter_bank_graph
        return {} if graph is None else {"filter_bank_graph": graph}

    def faults(self) -> Iterator[str]:
        yield from self.settings.faults()
        if [item.role for item in self.inputs] not in (["values"], ["values", "sample_mask"]):
            yield "its inputs do not suit audio rows"
        for item in self.inputs:
            if item.shape not in self.settings.layouts():
                yield f"the input {item.name!r} does not suit its clips"

    def describe(self) -> str:
        settings = self.settings
        length = "brought to" if settings.min_samples == settings.max_samples else "up to"
        return (
            f"an audio clip, in mono at {settings.sample_rate:,} Hz, {length} {self.lengths.limit}"
        )

    def rows(self, values: Any, options: ReadOptions) -> Inputs:
        return clip_rows(values, options)

    def made_up_rows(self, rng: "np.random.Generator") -> Inputs:
        rate, samples = self.settings.sample_rate, self.settings.max_samples
        samples = min(samples, _TIMED_SECONDS * rate) if self.settings.step else samples
        return [Clip(made_up_clip(samples, rng), rate) for _ in range(made_up_shape((samples,))[0])]

    def preprocessor(self, locate: Locate) -> AudioPreprocessor:
        companions = {setting: locate(name)[1] for setting, name in self.files.items()}
        return AudioPreprocessor(self.settings, self.inputs, companions)
