"""What is served: one version of a bundle at a time, with a monitor on its results."""

import contextvars
import gc
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edgeuq.arrays import Array
from edgeuq.atomic import refuse_to_overwrite
from edgeuq.backports import cached_property
from edgeuq.bundle import Bundle, BundlePath, open_snapshot
from edgeuq.bundle.reader import SUFFIX
from edgeuq.bundle.stored_files import Stamp, stamp_of
from edgeuq.errors import EdgeuqError, first_line
from edgeuq.monitor.watch import Sensitivity, Watch
from edgeuq.runtime.plan import ScorePlan
from edgeuq.scoring.job import Job
from edgeuq.serve.batcher import Batcher
from edgeuq.serve.metrics import ServerMetrics
from edgeuq.serve.recorder import Recorder
from edgeuq.tables import ReadOptions
from edgeuq.tables.results.log import now

_NUMBER_BYTES = 24
_LOOK_SECONDS = 0.5  # between looks at the folder, and at the results since the last look
_RETRY_SECONDS = 60  # for a folder that failed and has not changed: the disk may have been full


@dataclass(frozen=True)
class Served:
    """A request takes it once, so a reload never shows it parts of two versions."""

    plan: ScorePlan
    fields: dict[str, Array]  # of a result, with no rows
    watch: Watch | None
    why_unwatched: str | None

    @property
    def name(self) -> str:
        return self.plan.bundle.name.removesuffix(SUFFIX)

    @cached_property
    def bytes_a_row(self) -> int:
        """About the most that one result takes, as JSON or as arrays."""
        labels = self.plan.bundle.manifest.labels
        named = sum(len(label.encode(errors="replace")) + _NUMBER_BYTES for label in labels)
        wide = _NUMBER_BYTES * len(labels) if self.plan.options.top_classes else named
        sizes = [2 * _NUMBER_BYTES if each.ndim == 1 else wide for each in self.fields.values()]
        return sum(sizes) + sum(len(text) + _NUMBER_BYTES for text in self.plan.origin.values())

    def describe(self) -> str:
        bundle = self.plan.bundle
        return f"{bundle.name} (version {bundle.version}) on {self.plan.engine.device}"


class Service:
    """Inside `with`, one thread scores, one follows the folder and the monitor, and one logs."""

    def __init__(
        self,
        bundle: BundlePath,
        job: Job,
        reading: ReadOptions,
        sensitivity: Sensitivity,
        say: Callable[[str], None],
        log: Path | None = None,
    ) -> None:
        self.job, self._on_message, self._sensitivity = job, say, sensitivity
        self._last_failure = ""
        self.served = self._opened(open_snapshot(bundle), None)
        self.reload_error: str | None = None
        refuse_to_overwrite(log, *self.served.plan.bundle.places)
        self.recorder = Recorder(log, self.say) if log else None
        if self.recorder:
            reading = replace(reading, keep=tuple(dict.fromkeys((*reading.keep, "id"))))
            if self.served.watch:
                self.recorder.resume(self.served.watch)
        self.metrics = ServerMetrics(
            lambda: self.served.watch, lambda: bool(self.reload_error), self.recorder
        )
        self.batcher = Batcher(reading, self._note)
        self._failed: tuple[dict[str, Stamp | None], float] | None = None
        self._unseen: list[dict[str, Array]] = []  # results that the monitor has yet to see
        self._unseen_rows = 0
        self._lock = threading.RLock()  # for those, the monitor, and a swap of versions
        self._stopping = threading.Event()
        self._threads = [
            threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True)
            for work in (self.batcher.run, self._follow, self._record)
        ]

    def __enter__(self) -> "Service":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stopping.set()
        self.batcher.stop()
        for thread in self._threads:
            thread.join()
        self.catch_up()
        if self.recorder:
            self.recorder.write()
            self.recorder.save(self.served.watch)

    def _record(self) -> None:
        if self.recorder:
            self.recorder.run(self._stopping, lambda: self.served.watch)

    def say(self, message: str) -> None:
        with suppress(Exception):  # a log that fails must stop neither scoring nor reloads
            self._on_message(message)

    @contextmanager
    def _going_on(self, work: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failure = f"{work} failed, and goes on. {type(error).__name__}: {first_line(error)}."
            if failure != self._last_failure:
                self.say(failure)
            self._last_failure = failure

    def catch_up(self) -> None:
        """The monitor takes results in bulk, where it costs a request next to nothing."""
        with self._lock, self._going_on("Watching the results"):
            parts, self._unseen, self._unseen_rows = self._unseen, [], 0
            if parts and (watch := self.served.watch):
                fields = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
                for alarm in watch.observe_all(fields, now()):
                    self.say(f"Alarm at row {alarm.row:,}. {alarm.message}")

    def _note(self, plan: ScorePlan, fields: dict[str, Array]) -> None:
        self.metrics.count_batch(fields)
        with self._lock:
            if plan is self.served.plan and len(fields["prediction"]):
                self._unseen.append(fields)
                self._unseen_rows += len(fields["prediction"])
            if self._unseen_rows >= 1024:  # the other thread may be busy with a reload
                self.catch_up()

    def _follow(self) -> None:
        version = self.served.plan.bundle.version
        while not self._stopping.wait(_LOOK_SECONDS):
            if version != (version := self.served.plan.bundle.version):
                gc.collect()  # the traceback of a bad request may hold the old model in a cycle
            self.catch_up()
            with self._going_on("Following the bundle's folder"):
                self._reload_if_changed()

    def _reload_if_changed(self) -> None:
        current = self.served
        folder = current.plan.bundle.folder
        stamps = _stamps(folder)
        if self._failed and self._failed[0] == stamps and time.monotonic() < self._failed[1]:
            return
        try:
            if current.plan.bundle.is_stale():
                bundle = open_snapshot(folder, verify=True)  # it may still be changing
                self._swap(self._opened(bundle, current))
        except Exception as error:
            cause = str(error) if isinstance(error, EdgeuqError) else f"{first_line(error)}."
            if cause != self.reload_error:
                self.metrics.count_reload("failed")
                self.say(f"Still serving {current.describe()}, since its folder fails. {cause}")
            self._failed, self.reload_error = (stamps, time.monotonic() + _RETRY_SECONDS), cause
        else:
            self._failed = self.reload_error = None

    def _swap(self, served: Served) -> None:
        with self._lock:
            self.catch_up()
            self.served = served
        self.metrics.count_reload("loaded")
        self.say(f"Now serving {served.describe()}")

    def _opened(self, bundle: Bundle, earlier: Served | None) -> Served:
        plan = self.job.open(bundle)
        fields = plan.no_scores().fields()
        try:
            watch = Watch(plan, self._sensitivity)
        except EdgeuqError as error:
            self.say(f"The results are not monitored. {error}")
            return Served(plan, fields, None, str(error))
        if earlier and earlier.watch and earlier.watch.identity == watch.identity:
            watch = earlier.watch  # the same reference and promises, so the evidence stands
        return Served(plan, fields, watch, None)


def _stamps(folder: Path) -> dict[str, Stamp | None]:
    with suppress(OSError):
        return {path.name: stamp_of(path) for path in folder.iterdir()}
    return {}
