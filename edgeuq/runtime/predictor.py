"""The predictor: a bundle on a device, ready to score rows."""

import functools
import weakref
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, Literal

from edgeuq.bundle import Bundle, BundlePath, open_snapshot
from edgeuq.bundle.reader import version_of
from edgeuq.errors import BundleError, OptionError
from edgeuq.modalities.sources import read_rows, read_values
from edgeuq.runtime.encoded import EncodedRows, encode_rows
from edgeuq.runtime.engine import Engine, warn_of_truncation
from edgeuq.runtime.inputs import with_stored_hop
from edgeuq.runtime.live import Stream
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.runtime.plan import ScorePlan
from edgeuq.runtime.policy import asked_among, exits_early, plan_for, policy_for, rules_for
from edgeuq.runtime.promise import promise_of
from edgeuq.runtime.stream import score_good_rows
from edgeuq.tables import ReadOptions, Rows
from edgeuq.tables.table import show
from edgeuq.uncertainty.options import (
    MissLimits,
    WidthLimits,
    miss_pairs,
    width_limits,
)
from edgeuq.uncertainty.scores import Scores

Frames = Literal["rgb", "bgr"]
_PLAIN_READING = ReadOptions()
_SCORE_OPTIONS = (
    *("method", "k", "seed", "dropout_rate", "masks", "measure", "raw", "coverage", "max_error"),
    *("keep_top", "max_miss", "max_novelty", "top_classes", "max_width", "policy"),
)


class _Loaded:
    """One version on a device. A call takes it once, so a reload never shows it parts of two."""

    def __init__(self, bundle: Bundle, options: LoadOptions) -> None:
        engine = functools.cache(
            lambda staged: open_engine(bundle, options._replace(early_exit=staged))
        )
        chosen = asked_among({"early_exit": options.early_exit})

        def plan(*values: Any) -> ScorePlan:
            asked = chosen | asked_among(dict(zip(_SCORE_OPTIONS, values, strict=True)))
            return plan_for(engine(exits_early(bundle.manifest, asked)), asked)

        self.engine = engine(exits_early(bundle.manifest, chosen))
        self.plan = functools.lru_cache(8, typed=True)(plan)
        _LOADED[bundle.folder, bundle.version, options] = self


# A pickle finds its version here in the process that loaded it, and in that one's forked children.
_LOADED: weakref.WeakValueDictionary[tuple[Path, str, LoadOptions], _Loaded]
_LOADED = weakref.WeakValueDictionary()


class Predictor:
    """Made by `edgeuq.load`: a snapshot of a bundle, whose answers change only on `reload`.

    Threads may share one, and forked processes may inherit it.
    """

    def __init__(self, loaded: _Loaded, options: LoadOptions, frames: Frames) -> None:
        self._loaded = loaded
        self._options = options
        self._frames = frames

    @property
    def _engine(self) -> Engine:
        return self._loaded.engine

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes, in the order of `probabilities`, or several targets; else empty."""
        return self._engine.bundle.manifest.labels

    @property
    def methods(self) -> tuple[str, ...]:
        """The values that `method` can have with this bundle."""
        return self._engine.methods

    @property
    def device(self) -> str:
        """The device that runs the model; never `auto`."""
        return str(self._engine.device)

    @property
    def promise(self) -> str | None:
        """What the bundle's policy promises, in words. None without a policy."""
        bundle = self._engine.bundle
        return promise_of(rules_for(bundle, {})) if bundle.manifest.policy else None

    @property
    def version(self) -> str:
        """A name for all that it holds, fitted parts too. Copies of one bundle share it."""
        return self._engine.bundle.version

    def is_stale(self) -> bool:
        """Whether the bundle's folder has changed or gone since it was loaded."""
        return self._engine.bundle.is_stale()

    def reload(self) -> bool:
        """Move to what the folder now holds, and say whether that is a different version.

        Other threads go on scoring meanwhile. If the folder is damaged or half copied, this
        raises an error, and the predictor stays as it was.
        """
        earlier = self._loaded
        if not earlier.engine.bundle.is_stale():
            return False
        # It has just changed, and may still be changing.
        bundle = open_snapshot(earlier.engine.bundle.folder, verify=True)
        _check_frames(self._frames, bundle)
        loaded = _Loaded(bundle, self._options)
        if self._loaded is not earlier:  # another thread's reload ended first, and may be newer
            self.reload()
        else:
            self._loaded = loaded
        return True

    def encode(self, inputs: Any, *, sample_rate: int | None = None) -> EncodedRows:
        """Run the encoder once, for any number of calls of `score`, `calibrate` and the fits."""
        engine = self._engine
        encoded, truncated = encode_rows(engine, self._read(engine, inputs, sample_rate))
        warn_of_truncation(engine, truncated, len(encoded))
        return encoded

    def score(
        self,
        inputs: Any,
        *,
        method: str | None = None,
        k: int | None = None,
        seed: int | None = None,
        dropout_rate: float | None = None,
        masks: str = "stratified",
        measure: str | None = None,
        raw: bool = False,
        coverage: float | None = None,
        max_error: float | None = None,
        keep_top: bool | None = None,
        max_miss: MissLimits | None = None,
        max_novelty: float | None = None,
        max_width: WidthLimits | None = None,
        policy: bool = True,
        top_classes: int | None = None,
        sample_rate: int | None = None,
        on_error: Literal["stop", "skip"] = "stop",
    ) -> Scores:
        """Score texts, pairs of texts, an array or data frame of numbers, images or encoded rows.

        An option that is left out comes from the bundle's policy. `policy=False` drops that, and
        `raw` drops what needs a calibration. Without one, the method is `softmax`, `k` is 20, the
        seed is 0, and there is no limit.

        A stored calibration applies unless `raw` is set. `coverage`, `max_error`, `max_miss` and
        `max_width` need one, and `max_novelty` needs `fit_novelty`. Each of those four limits adds
        `defer` and `defer_reason`.

        - `method` is one of `methods`. `softmax` is one pass with dropout off.
        - `k` and `seed` choose the samples of a method that has them, such as `mc`.
        - `dropout_rate` replaces the trained rate, and `masks="independent"` draws as a
          framework's dropout does, for comparison.
        - `measure` names the field that fills `uncertainty`.
        - `coverage=0.95` adds `set`, or an interval, which holds the truth for that share of
          rows. With `keep_top`, a set always holds the predicted class.
        - `max_error=0.05` defers enough that at most that share of the other rows are wrong.
        - `max_miss={"fault": 0.05}` defers enough that at most that share of the rows that truly
          are `fault` are accepted without that label.
        - `max_novelty=0.99` defers rows that are stranger than that share of familiar ones.
        - `max_width=8` defers rows whose interval is wider, and `coverage` then holds among the
          others. Several targets may each have their own: `max_width={"heat": 8}`.
        - `top_classes` shortens the `probabilities` of `records()`, and changes nothing else.
        - `sample_rate` is that of audio which is given as arrays.
        - `on_error="skip"` scores the good rows, and lists the others in `Scores.errors`.
        """
        options = (
            method,
            k,
            seed,
            dropout_rate,
            masks,
            measure,
            raw,
            coverage,
            max_error,
            keep_top,
            None if max_miss is None else miss_pairs(max_miss),
            max_novelty,
            top_classes,
            None if max_width is None else width_limits(max_width),
            policy,
        )
        try:
            plan = self._loaded.plan(*options)
        except TypeError as error:
            if several := [each for each in options if not isinstance(each, Hashable)]:
                raise OptionError(
                    f"Each option of `score` takes one value, not {show(several[0])}. Call it "
                    "once for each."
                ) from error
            raise
        if on_error == "stop":
            as_given = sample_rate is None and self._frames == "rgb" and plan.table is None
            scores = plan.score(
                inputs if as_given else self._read(plan.engine, inputs, sample_rate)
            )
        elif on_error == "skip":
            scores = self._score_skipping(plan, inputs, sample_rate)
        else:
            raise OptionError(f'on_error must be "stop" or "skip", not {on_error!r}.')
        may_be_cut = plan.one_row is None  # which is for numbers, and spares them a summary
        if may_be_cut and scores.truncated and not isinstance(inputs, EncodedRows):
            warn_of_truncation(plan.engine, scores.truncated, len(scores))
        return scores

    def stream(self, *, hop: float | None = None, events: bool = False, **options: Any) -> Stream:
        """Score a recording as its samples come, a window every `hop` samples or seconds of sound.

        With `events`, it gives events in place of windows. `options` are those of `score`.
        """
        if unknown := options.keys() - _SCORE_OPTIONS:
            raise OptionError(f"`{min(unknown)}` is no option of `stream`. Use those of `score`.")
        own = options | {
            "max_miss": miss_pairs(options.get("max_miss")),
            "max_width": width_limits(options.get("max_width")),
        }
        plan = self._loaded.plan(*map(own.get, _SCORE_OPTIONS))
        policy = policy_for(plan.bundle.manifest, options)
        return Stream(plan, with_stored_hop(ReadOptions(hop=hop), policy).hop, events)

    def _read(self, engine: Engine, inputs: Any, sample_rate: int | None) -> Any:
        if isinstance(inputs, EncodedRows):
            return inputs
        if sample_rate is None and self._frames == "rgb":
            return engine.modality.rows(inputs, _PLAIN_READING)
        reading = ReadOptions(sample_rate=sample_rate, frames=self._frames)
        return read_values(inputs, engine.modality, reading)

    def _score_skipping(self, plan: ScorePlan, inputs: Any, sample_rate: int | None) -> Scores:
        if isinstance(inputs, EncodedRows):
            rows = Rows.numbered(inputs)
        else:
            reading = ReadOptions(sample_rate=sample_rate, frames=self._frames, on_error="skip")
            rows = read_rows(inputs, plan.engine.modality, reading)
        if not len(rows) and not rows.errors:
            return plan.score(inputs)  # which says that there are no rows
        return score_good_rows(plan, rows)

    def __reduce__(self) -> tuple[Any, ...]:
        bundle = self._engine.bundle
        files = None
        if bundle.is_stale():  # so no other process could open this version
            files = {name: bundle.read(name) for name in bundle.manifest.files}
        return _restore, (
            bundle.folder,
            bundle.manifest_content,
            files,
            self._options,
            self._frames,
        )

    def __repr__(self) -> str:
        return f"Predictor({self._engine.bundle.name!r}, device={self.device!r})"


def load(
    bundle: BundlePath = None,
    *,
    device: str = "auto",
    threads: int | None = None,
    max_batch_tokens: int | None = None,
    early_exit: bool | None = None,
    frames: Literal["rgb", "bgr"] = "rgb",
) -> Predictor:
    """Open a bundle: the one named, else $EDGEUQ_BUNDLE, else the only one in this folder.

    `auto` takes CUDA where it loads, else the CPU. A device that is named and does not load is
    an error. `max_batch_tokens` bounds memory, and never changes a result. With `early_exit`,
    a row leaves at the first fitted exit that is sure of it, and its `exit` says where. The
    bundle's policy decides that, unless it is given.
    `frames="bgr"` says that images given as arrays are blue first, as OpenCV's are.
    """
    options = LoadOptions(device, threads, max_batch_tokens, early_exit)
    opened = open_snapshot(bundle)
    _check_frames(frames, opened)
    return Predictor(_Loaded(opened, options), options, frames)


def _check_frames(frames: str, bundle: Bundle) -> None:
    if frames not in ("rgb", "bgr"):
        raise OptionError(f'frames must be "rgb" or "bgr", not {frames!r}.')
    modality = bundle.manifest.modality
    if frames != "rgb" and "frames" not in modality.own_options:
        raise OptionError(f"This model takes {modality.reader.noun}. Leave out `frames`.")


def _restore(
    folder: Path,
    manifest_content: bytes,
    files: Mapping[str, bytes] | None,
    options: LoadOptions,
    frames: Frames,
) -> Predictor:
    if loaded := _LOADED.get((folder, version_of(manifest_content), options)):
        return Predictor(loaded, options, frames)
    if files is not None:
        bundle = Bundle.from_pieces(folder, manifest_content, lambda name: [files[name]])
    elif (bundle := open_snapshot(folder)).manifest_content != manifest_content:
        raise BundleError(
            f"{folder} has changed since this predictor was loaded, so its results could differ. "
            "Open it again with edgeuq.load."
        )
    return Predictor(_Loaded(bundle, options), options, frames)
