"""From a file, an array or any Python value to mono samples at a model's rate."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import BadRowError, OptionError, RowError, needs_extra
from edgeuq.modalities.audio.sound_files import open_sound
from edgeuq.modalities.files import FileReader
from edgeuq.modalities.values import as_named, each_checked
from edgeuq.tables import ReadOptions
from edgeuq.tables.table import FileContent

_BLOCK_VALUES = 2**16  # read at once, and at most as many again once resampled
_MOST_STRETCH = 1000  # between two rates; beyond it, one of them is damaged or in kHz

USUAL_COLUMNS = ("audio", "audiopath", "audiofile", "clip", "sound", "wav", "recording")

_COLUMNS = FileReader("audio clip", {}, USUAL_COLUMNS)
_MOST_CHANNELS = 8  # an axis this short is the channels
_PCM = ("int8", "uint8", "int16", "int32")
_LOUDEST = 16  # far past any overshoot of a filter, and far below a 16-bit recording's peak
_TAKEN = "Pass paths, or arrays of [samples] or [samples, channels]"


@dataclass(frozen=True, eq=False)
class Clip:
    """An array that knows its rate."""

    samples: Array  # [samples] or [samples, channels], as floats or as PCM integers
    rate: int

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """What its hash is taken of."""
        return np.asarray(self.samples, dtype, copy=copy)


def read_clip(clip: Path | FileContent | Clip, rate: int, most: int) -> Array:
    """Its first `most` samples, as float32, and one more if it goes on."""
    if not isinstance(clip, Clip):
        with open_sound(clip) as file:
            size = _block_size(file.rate, rate, file.channels)
            return _start_of(file.blocks(size), file.rate, rate, most, str(clip))
    samples = clip.samples.reshape(len(clip.samples), -1) if clip.samples.size else np.zeros((0, 1))
    size = _block_size(clip.rate, rate, samples.shape[1])
    blocks = (as_floats(samples[at : at + size]) for at in range(0, len(samples), size))
    return _start_of(blocks, clip.rate, rate, most, "the clip")


def read_stream(clip: Path | FileContent, rate: int) -> Iterator[Array]:
    """A file of any length, in blocks of mono at that rate."""
    with open_sound(clip) as file:
        blocks = file.blocks(_block_size(file.rate, rate, file.channels))
        yield from _in_mono(blocks, file.rate, rate, str(clip))


def _in_mono(blocks: Iterable[Array], own_rate: int, rate: int, name: str) -> Iterator[Array]:
    if max(own_rate / rate, rate / own_rate) > _MOST_STRETCH:
        raise RowError(
            f"{name} has a rate of {own_rate:,} Hz, too far from the model's {rate:,} Hz. "
            "Correct its rate."
        )
    mono = (block.mean(axis=1) for block in blocks)
    return mono if own_rate == rate else _resampled(mono, own_rate, rate)


def _block_size(own_rate: int, rate: int, channels: int) -> int:
    return max(1, int(_BLOCK_VALUES * min(own_rate / rate, 1 / channels)))


def as_floats(samples: Array) -> Array:
    """Integers are scaled as a WAV file's are."""
    floats = samples.astype(np.float32)
    if samples.dtype.kind == "f":
        return floats
    return floats / np.float32(2 ** (8 * samples.itemsize - 1)) - (samples.dtype.kind == "u")


def _start_of(blocks: Iterable[Array], own_rate: int, rate: int, most: int, name: str) -> Array:
    parts, count = [np.zeros(0, np.float32)], 0
    for part in _in_mono(blocks, own_rate, rate, name):
        parts.append(part)
        if (count := count + len(part)) > most:
            break
    samples = np.concatenate(parts)[: most + 1].copy()
    if not count:
        raise RowError(f"{name} is empty. Replace it, or leave it out.")
    if not np.isfinite(samples).all():
        raise RowError(f"{name} has samples that are not finite. Replace it.")
    if max(samples.max(), -samples.min()) > _LOUDEST:
        raise RowError(
            f"{name} has samples far outside -1 to 1. If they are 16-bit values, store them as "
            "int16, or divide them by 32768."
        )
    return samples


def _resampled(blocks: Iterable[Array], own_rate: int, rate: int) -> Iterator[Array]:
    with needs_extra("audio", f"Resampling audio from {own_rate:,} to {rate:,} Hz"):
        import soxr

    stream = soxr.ResampleStream(own_rate, rate, 1, "float32", "HQ")
    yield from map(stream.resample_chunk, blocks)
    yield stream.resample_chunk(np.zeros(0, np.float32), last=True)


def clip_rows(values: Any, options: ReadOptions) -> list[Path | FileContent | Clip]:
    if hasattr(values, "columns") and (table := as_named(values, None)):
        values = table.column(table.input_places(_COLUMNS, options)[0])
    rows = [values] if _is_one_clip(values) else list(values)
    if rows and isinstance(rows[0], Real):  # a list of one clip's samples
        rows = [rows]
    return each_checked(rows, lambda position, row: _clip(row, options.sample_rate, position))


def _is_one_clip(values: Any) -> bool:
    if isinstance(values, str | bytes | os.PathLike | Mapping) or not isinstance(values, Iterable):
        return True
    shape = getattr(values, "shape", None)
    if shape is None or (len(shape) == 1 and np.asarray(values).dtype.kind in "OU"):
        return False
    return len(shape) < 2 or (len(shape) == 2 and shape[1] <= _MOST_CHANNELS)


def _clip(row: Any, sample_rate: Any, position: int) -> Path | FileContent | Clip:
    row = FileContent.of(row) if isinstance(row, dict) else row
    if isinstance(row, Path | FileContent | Clip):
        return row
    if isinstance(row, str | os.PathLike):
        return Path(row)
    if isinstance(row, Mapping) and {"array", "sampling_rate"} <= row.keys():
        row, sample_rate = row["array"], row["sampling_rate"]  # as Transformers' pipelines take it
    samples = checked_samples(row, position)
    if sample_rate is None:
        raise OptionError(
            "An array does not say how fast it was recorded. Add `sample_rate=`, in Hz; to "
            "calibrate, fit or bench, add `reading=ReadOptions(sample_rate=...)`."
        )
    if not isinstance(sample_rate, Real) or not 1 <= float(sample_rate) < 2**31 or sample_rate % 1:
        raise OptionError(f"`sample_rate` must be a whole number of Hz, not {sample_rate!r}.")
    return Clip(samples, int(float(sample_rate)))


def checked_samples(row: Any, position: int) -> Array:
    try:
        samples = np.asarray(row)
    except (ValueError, TypeError, RuntimeError):  # ragged, or a tensor that NumPy cannot see
        samples = np.array(None)
    if not samples.ndim or samples.dtype.kind not in "fiu":
        raise BadRowError(position, f"this {type(row).__name__} is not a clip. {_TAKEN}.")
    if samples.dtype.kind != "f" and samples.dtype.name not in _PCM:
        raise BadRowError(
            position,
            f"{samples.dtype} samples have no known range. Pass floats from -1 to 1, or one of "
            f"{', '.join(_PCM)}.",
        )
    if samples.ndim > 2 or (samples.ndim == 2 and min(samples.shape) > _MOST_CHANNELS):
        raise BadRowError(position, f"an array of {list(samples.shape)} is not a clip. {_TAKEN}.")
    return samples.T if samples.ndim == 2 and samples.shape[1] > _MOST_CHANNELS else samples
