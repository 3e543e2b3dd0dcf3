"""Python values as clips: paths, or arrays of samples with their rate."""

import os
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import BadRowError, OptionError, warn
from edgeuq.modalities.audio.clips import Clip
from edgeuq.modalities.checking import each_checked
from edgeuq.modalities.files import FileContent, FileReader
from edgeuq.modalities.named_values import as_named
from edgeuq.tables import ReadOptions

USUAL_COLUMNS = ("audio", "audiopath", "audiofile", "clip", "sound", "wav", "recording")

_COLUMNS = FileReader("audio clip", {}, USUAL_COLUMNS)
_MOST_CHANNELS = 8  # an axis this short is the channels
_PCM = ("int8", "uint8", "int16", "int32")
_LOUDEST = 16  # far past any overshoot of a filter, and far below a 16-bit recording's peak
_TAKEN = "Pass paths, or arrays of [samples] or [samples, channels]"


def clip_rows(values: Any, options: ReadOptions) -> list[Path | FileContent | Clip]:
    if hasattr(values, "columns") and (table := as_named(values, None)):
        values = table.column(table.input_places(_COLUMNS, options)[0])
    rows = [values] if _is_one_clip(values) else list(values)
    if rows and isinstance(rows[0], Real):  # a list of one clip's samples
        rows = [rows]
    clips = each_checked(rows, lambda position, row: _clip(row, options.sample_rate, position))
    new = (clip for clip, row in zip(clips, rows, strict=True) if clip is not row)
    if any(isinstance(clip, Clip) and _is_unscaled(clip.samples) for clip in new):
        warn(
            "Some clips have samples far outside -1 to 1, the range that files are read in. If "
            "they are 16-bit values, pass them as int16, or divide them by 32768."
        )
    return clips


def _is_one_clip(values: Any) -> bool:
    if isinstance(values, str | bytes | os.PathLike | Mapping) or not isinstance(values, Iterable):
        return True
    shape = getattr(values, "shape", None)
    if shape is None or (len(shape) == 1 and np.asarray(values).dtype.kind in "OU"):
        return False
    return len(shape) < 2 or (len(shape) == 2 and shape[1] <= _MOST_CHANNELS)


def _clip(row: Any, sample_rate: Any, position: int) -> Path | FileContent | Clip:
    if isinstance(row, Path | FileContent | Clip):
        return row
    if isinstance(row, str | os.PathLike):
        return Path(row)
    if isinstance(row, Mapping) and {"array", "sampling_rate"} <= row.keys():
        row, sample_rate = row["array"], row["sampling_rate"]  # as Transformers' pipelines take it
    samples = _samples(row, position)
    if sample_rate is None:
        raise OptionError(
            "An array does not say how fast it was recorded. Add `sample_rate=`, in Hz; to "
            "calibrate, fit or bench, add `reading=ReadOptions(sample_rate=...)`."
        )
    if not isinstance(sample_rate, Real) or not 1 <= float(sample_rate) < 2**31 or sample_rate % 1:
        raise OptionError(f"`sample_rate` must be a whole number of Hz, not {sample_rate!r}.")
    return Clip(samples, int(float(sample_rate)))


def _samples(row: Any, position: int) -> Array:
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


def _is_unscaled(samples: Array) -> bool:
    return samples.dtype.kind == "f" and bool(_LOUDEST < samples.max(initial=0) < np.inf)
