"""The predictor: a bundle on a device, ready to score rows."""

import functools
from pathlib import Path
from typing import Any

from edgeuq.bundle import Bundle, BundlePath, Manifest, open_bundle
from edgeuq.errors import BundleError
from edgeuq.modalities.reading import read_values
from edgeuq.runtime.encoded import EncodedRows, encode_rows
from edgeuq.runtime.engine.opening import LoadOptions, open_engine
from edgeuq.runtime.engine.running import warn_of_truncation
from edgeuq.runtime.plan import ScorePlan, make_plan
from edgeuq.tables import ReadOptions
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.scores import Scores

_LoadOptions = LoadOptions  # the name that pickles of format 1's release hold


class Predictor:
    """Made by `edgeuq.load`. Threads may share one, and a pickle of it opens the bundle again."""

    def __init__(self, bundle: Bundle, options: LoadOptions) -> None:
        self._engine = open_engine(bundle, options)
        self._folder = bundle.folder.absolute()
        self._options = options
        self._plan = functools.lru_cache(8, typed=True)(self._make_plan)

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes, in the order of the columns of `probabilities`; empty for regression."""
        return self._engine.bundle.manifest.labels

    @property
    def methods(self) -> tuple[str, ...]:
        return self._engine.methods

    @property
    def device(self) -> str:
        """The device that runs the model; never `auto`."""
        return str(self._engine.device)

    def encode(self, inputs: Any, *, sample_rate: int | None = None) -> EncodedRows:
        """Run the encoder once, for any number of calls of `score`, `calibrate` and the fits."""
        encoded, truncated = encode_rows(self._engine, self._read(inputs, sample_rate))
        warn_of_truncation(self._engine, truncated, len(encoded))
        return encoded

    def score(
        self,
        inputs: Any,
        *,
        method: str = "softmax",
        k: int = 20,
        seed: int = 0,
        dropout_rate: float | None = None,
        masks: str = "stratified",
        measure: str | None = None,
        raw: bool = False,
        coverage: float | None = None,
        max_error: float | None = None,
        keep_top: bool = False,
        sample_rate: int | None = None,
    ) -> Scores:
        """Score texts, pairs of texts, an array or data frame of numbers, images or encoded rows.

        A stored calibration applies unless `raw` is set. With one, `coverage` adds `set`, which
        holds the true class for that share of rows (and with `keep_top`, always the predicted
        one), and `max_error` adds `defer`, which leaves at most that error among the other rows.
        `masks="independent"` draws as a framework's dropout does, for comparison.
        `sample_rate` is that of audio which is given as arrays.
        """
        scores = self._plan(
            method, k, seed, dropout_rate, masks, measure, raw, coverage, max_error, keep_top
        ).score(self._read(inputs, sample_rate))
        if scores.truncated and not isinstance(inputs, EncodedRows):
            warn_of_truncation(self._engine, scores.truncated, len(scores))
        return scores

    def _read(self, inputs: Any, sample_rate: int | None) -> Any:
        if sample_rate is None or isinstance(inputs, EncodedRows):
            return inputs
        return read_values(inputs, self._engine.modality, ReadOptions(sample_rate=sample_rate))

    def _make_plan(self, *values: Any) -> ScorePlan:
        return make_plan(self._engine, ScoreOptions(Sampling(*values[:5]), *values[5:]))

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._folder, self._engine.bundle.manifest, self._options)

    def __repr__(self) -> str:
        return f"Predictor({self._engine.bundle.name!r}, device={self.device!r})"


def load(
    bundle: BundlePath = None,
    *,
    device: str = "auto",
    threads: int | None = None,
    max_batch_tokens: int | None = None,
    early_exit: bool = False,
) -> Predictor:
    """Open a bundle: the one named, else $EDGEUQ_BUNDLE, else the only one in this folder.

    `auto` takes CUDA where it loads, else the CPU. A device that is named and does not load is
    an error. `max_batch_tokens` bounds memory, and never changes a result. With `early_exit`,
    a row leaves at the first fitted exit that is sure of it, and its `exit` says where.
    """
    options = LoadOptions(device, threads, max_batch_tokens, early_exit)
    return Predictor(open_bundle(bundle), options)


def _reopen(folder: Path, manifest: Manifest, options: LoadOptions) -> Predictor:
    bundle = open_bundle(folder)
    if bundle.manifest != manifest:
        raise BundleError(
            f"{folder} has changed since this predictor was loaded, so its results could differ. "
            "Open it again with edgeuq.load."
        )
    return Predictor(bundle, options)
