"""From clips to a model's input: cut or filled to its length, then scaled or made a spectrogram."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import BadRowError, RowError
from edgeuq.modalities.audio.clips import clip_rows, read_clip
from edgeuq.modalities.audio.filter_bank import FilterBank, LogMels
from edgeuq.modalities.modality import (
    MOST_VALUES,
    Lengths,
    ModelInput,
    Positions,
    Prepared,
    Preprocess,
)
from edgeuq.modalities.statistics import SHORTEST_SIGNAL, InputStatistics, Signals
from edgeuq.tables import ReadOptions

_AS_READ = ReadOptions()  # arrays have been given their rate by now
_KEPT_SAMPLES = 2**24  # 64 MB of decoded clips; the rest are decoded again for their batch
_LEAST_VARIANCE = 1e-7
_SILENCE = 1e-10  # a variance, about that of the last bit of 16
_MOST_BANDS = _MOST_WINDOW = 2**12


@dataclass(frozen=True, kw_only=True)
class AudioSettings(Preprocess):
    kind: Literal["audio"] = "audio"
    sample_rate: int
    min_samples: int  # a shorter clip gets zeros at its end
    max_samples: int  # a longer clip is cut
    step: int = 0  # how many samples count as a token; 0 where the input has one shape
    normalize: bool = False  # each clip, to a mean of 0 and a variance of 1
    filter_bank: FilterBank | None = None
    filter_bank_graph: str | None = None  # the same as an ONNX file, for a pack's reader

    @property
    def lengths(self) -> Lengths:
        limit = f"{self.max_samples / self.sample_rate:.5g} s"
        if not self.step:
            return Lengths(limit=limit)
        most = 1 + (self.max_samples - self.min_samples) // self.step
        return Lengths(1, most, limit=limit, first=self.min_samples, step=self.step)

    def samples_in(self, tokens: int) -> int:
        """Of the longest clip that has so many tokens."""
        if not self.step:
            return self.max_samples
        return min(self.min_samples + tokens * self.step - 1, self.max_samples)

    def layouts(self) -> list[tuple[Any, ...]]:
        """The shapes in which a model may take such clips; the usual one comes first."""
        if self.filter_bank:
            return [("batch", self.filter_bank.frames, self.filter_bank.bands)]
        samples = "samples" if self.step else self.max_samples
        return [("batch", samples), ("batch", 1, samples), ("batch", samples, 1)]

    def faults(self) -> Iterator[str]:
        in_order = 1 <= self.min_samples <= self.max_samples <= MOST_VALUES
        if not (in_order and 1 <= self.sample_rate < 2**31 and 0 <= self.step <= MOST_VALUES):
            yield "its sample rate or its clips' lengths are impossible"
        if (bank := self.filter_bank) is None:
            if not self.step and self.min_samples != self.max_samples:
                yield "its clips vary in length, and its input does not"
        elif (
            min(bank.window, bank.hop, bank.bands, bank.frames) < 1
            or bank.window > min(self.min_samples, _MOST_WINDOW)
            or bank.bands > _MOST_BANDS
            or bank.frames * max(bank.bands, bank.window) > MOST_VALUES
            or bank.std <= 0
            or self.step
        ):
            yield "its filter bank is impossible"


class AudioPreprocessor:
    def __init__(
        self, settings: AudioSettings, inputs: Sequence[ModelInput], companions: Mapping[str, bytes]
    ) -> None:
        self._settings = settings
        self._inputs = inputs
        self._companions = companions
        bank = settings.filter_bank
        self._log_mels = bank and LogMels(bank, settings.sample_rate)

    @cached_property
    def statistics(self) -> InputStatistics:
        """Loudness and treble; of a spectrogram, its level, its contrast and its change in time."""
        bank = self._settings.filter_bank
        sound = Signals(
            input=self._inputs[0].name,
            shape=(1, bank.frames, bank.bands) if bank else (1, 1, -1),
            axes=(0, 2, 1) if bank else (0, 1, 2),
            floor=_SILENCE,
        )
        steps = bank.frames if bank else self._settings.min_samples
        return InputStatistics((sound,) if steps >= SHORTEST_SIGNAL else ())

    def __call__(self, values: Any) -> Prepared:
        """Only decoding tells a length for certain, but thousands of clips would fill memory."""
        clips, rate = clip_rows(values, _AS_READ), self._settings.sample_rate
        most = self._settings.max_samples

        def decode(position: int) -> Array:
            try:
                return read_clip(clips[position], rate, most)
            except RowError as error:
                raise BadRowError(position, str(error)) from error

        kept: dict[int, Array] = {}
        counts, total = np.zeros(len(clips), np.int64), 0
        for position in range(len(clips)):
            counts[position] = len(samples := decode(position))
            if (total := total + len(samples)) <= _KEPT_SAMPLES:
                kept[position] = samples

        def samples_of(position: int) -> Array:
            samples = kept[position] if position in kept else decode(position)
            if len(samples) != counts[position]:
                raise BadRowError(position, "the clip changed while it was read. Score it again.")
            return samples[:most]

        return self._prepared(counts, samples_of)

    def made_up(
        self, rows: int, tokens: int, rng: "np.random.Generator", positive: bool = False
    ) -> Prepared:
        length = self._settings.samples_in(tokens)
        # Real clips seldom fill a fixed length, and the zeros after them are what a log minds.
        counts = [length if self._settings.step else max(1, length >> n % 2) for n in range(rows)]
        return self._prepared(np.array(counts), [made_up_clip(n, rng) for n in counts].__getitem__)

    def files(self) -> dict[str, bytes]:
        return dict(self._companions)

    def features(self, samples: Array) -> Array:
        """What the model reads of one clip, which is at its rate and within its length."""
        samples = np.pad(samples, (0, max(0, self._settings.min_samples - len(samples))))
        if self._settings.normalize:
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + _LEAST_VARIANCE)
        return self._log_mels(samples) if self._log_mels else samples

    def _prepared(self, counts: Array, samples_of: Callable[[int], Array]) -> Prepared:
        settings, positions = self._settings, np.arange(len(counts))

        def feed(rows: Positions) -> dict[str, Array]:
            values = np.stack([self.features(samples_of(int(at))) for at in positions[rows]])
            arrays = [values]
            if len(self._inputs) > 1:
                arrays.append(np.arange(values.shape[1]) < counts[rows, None])
            return {
                item.name: array.astype(item.dtype, copy=False).reshape(
                    len(array), *(n if isinstance(n, int) else -1 for n in item.shape[1:])
                )
                for item, array in zip(self._inputs, arrays, strict=True)
            }

        cut = np.flatnonzero(counts > settings.max_samples).tolist()
        if not settings.step:
            return Prepared(len(counts), feed, truncated_rows=cut)
        widths = counts.clip(settings.min_samples, settings.max_samples)
        return Prepared(len(counts), feed, settings.lengths.tokens_in(widths), cut, widths)


def made_up_clip(samples: int, rng: "np.random.Generator") -> Array:
    """A swelling tone in noise. Clips differ in pitch and loudness, so that they score apart."""
    steps = np.arange(samples)
    tone = np.sin(rng.uniform(0.02, 1.5) * steps) * np.sin(rng.uniform(1, 9) * steps / samples)
    noise = 10 ** rng.uniform(-2, -0.5) * rng.standard_normal(samples)
    return np.asarray(10 ** rng.uniform(-1.5, -0.4) * (tone + noise), np.float32)
