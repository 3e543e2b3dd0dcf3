"""What a server keeps on disk: its log, and its monitor's state. No answer waits for either."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from edgeuq.errors import EdgeuqError
from edgeuq.monitor.saving import read_state, restore, state_of
from edgeuq.monitor.state import write_document
from edgeuq.monitor.watch import Seen, Watch
from edgeuq.tables.results.log import Log

_WRITE_SECONDS, _STATE_SECONDS = 0.25, 10
_MOST_WAITING = 2**26  # bytes, should the disk hang


class Recorder:
    def __init__(self, path: Path, say: Callable[[str], None]) -> None:
        self.log, self._say = Log(path), say
        self.error: str | None = None
        self._state = path.with_name(f".{path.name}.state")  # which `LOG*` does not match
        self._waiting: deque[bytes] = deque()
        # Each counter has one thread that writes it.
        self._added = self._taken = self._dropped = self._failed = 0
        self._saved: Seen | None = None

    @property
    def lost(self) -> int:
        """The results that did not reach the log, at the most."""
        return self._dropped + self._failed

    def add(self, lines: bytes) -> None:
        if self._added - self._taken > _MOST_WAITING:
            self._dropped += lines.count(b"\n")
            self.error = f"Writing {self.log.path} takes too long. Check its disk."
        else:
            self._added += len(lines)
            self._waiting.append(lines)

    def resume(self, watch: Watch) -> None:
        try:
            if self._state.exists():
                restore(watch, read_state(watch, self._state), self._state)
        except EdgeuqError:
            self._say(f"The monitor starts afresh, since {self._state} is not of this calibration.")

    def run(self, stopping: threading.Event, watch: Callable[[], Watch | None]) -> None:
        due = time.monotonic() + _STATE_SECONDS
        while not stopping.wait(_WRITE_SECONDS):
            self.write()
            if time.monotonic() > due:
                due = time.monotonic() + _STATE_SECONDS
                self.save(watch())

    def write(self) -> None:
        if not (lines := b"".join(self._waiting.popleft() for _ in range(len(self._waiting)))):
            return
        try:
            self.log.append(lines)
            self.error = None
        except EdgeuqError as error:
            if not self.error:
                self._say(f"Answers go on, but are not logged. {error}")
            self.error, self._failed = str(error), self._failed + lines.count(b"\n")
        self._taken += len(lines)

    def save(self, watch: Watch | None) -> None:
        if watch and (seen := watch.seen) is not self._saved:
            with suppress(EdgeuqError):  # the log tells of a full disk
                write_document(self._state, state_of(watch, seen))
                self._saved = seen
