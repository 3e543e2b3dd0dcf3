"""Kaldi's log-mel filter bank, as the Audio Spectrogram Transformer reads it, in NumPy alone."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edgeuq.arrays import Array

LEAST_ENERGY = float(np.finfo(np.float32).eps)
_PRE_EMPHASIS = 0.97
_LOWEST_HZ = 20


@dataclass(frozen=True, kw_only=True)
class FilterBank:
    window: int  # samples in a frame
    hop: int  # samples from one frame to the next
    bands: int
    frames: int  # those that a clip does not fill are 0 before the scaling
    mean: float = 0.0
    std: float = 1.0

    @property
    def samples(self) -> int:
        """How many fill every frame."""
        return self.window + self.hop * (self.frames - 1)

    @property
    def fft_size(self) -> int:
        return 1 << (self.window - 1).bit_length()

    def spectra(self, frames: Array) -> Array:
        """Complex [frames, bins], from [frames, window]. It is linear, so it can be a kernel."""
        centred = frames - frames.mean(axis=1, keepdims=True)
        earlier = np.concatenate([centred[:, :1], centred[:, :-1]], axis=1)
        tapered = (centred - _PRE_EMPHASIS * earlier) * np.hanning(self.window)
        return np.fft.rfft(tapered, self.fft_size)

    def triangles(self, rate: int) -> Array:
        """[bands, bins], evenly spaced and straight-sided on the mel scale."""
        bins = _mels(np.fft.rfftfreq(self.fft_size, 1 / rate))
        lowest, highest = _mels(np.array([_LOWEST_HZ, rate // 2]))
        edges = np.linspace(lowest, highest, self.bands + 2)
        return np.array(
            [np.interp(bins, edges[at : at + 3], [0, 1, 0]) for at in range(self.bands)]
        )


@dataclass(frozen=True)
class LogMels:
    bank: FilterBank
    rate: int

    @cached_property
    def _triangles(self) -> Array:
        return self.bank.triangles(self.rate)

    def __call__(self, samples: Array) -> Array:
        """float32 [frames, bands], from at least one window of samples."""
        bank = self.bank
        frames = sliding_window_view(samples.astype(np.float64), bank.window)[:: bank.hop]
        spectra = bank.spectra(frames[: bank.frames])
        # Dot products, not `@`: OpenBLAS would start threads that spin against ONNX Runtime's.
        energies = np.vecdot((spectra.real**2 + spectra.imag**2)[:, None], self._triangles)
        logs = np.zeros((bank.frames, bank.bands), np.float32)
        logs[: len(energies)] = np.log(np.maximum(energies, LEAST_ENERGY))
        return (logs - bank.mean) / bank.std


def _mels(hertz: Array) -> Array:
    """Up to a factor, which no triangle depends on."""
    mels: Array = np.log1p(hertz / 700)
    return mels
