"""A log of results: each with an id and a time, appended to a file that may be rotated."""

import base64
import itertools
import os
import time
from dataclasses import replace
from datetime import datetime, timezone
from functools import lru_cache, partial
from pathlib import Path

from edgeuq.errors import EdgeuqError, OptionError
from edgeuq.spelling import option
from edgeuq.tables.rows import Rows

_MODE = 0o640  # it may hold inputs


@lru_cache(1)
def _second(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat()[:19]


def now() -> str:
    seconds, thousandths = divmod(time.time_ns() // 10**6, 1000)
    return f"{_second(seconds)}.{thousandths:03}Z"


class Log:
    """It opens the file for each write, and so follows a rotation without being told."""

    def __init__(self, path: Path) -> None:
        self.path, self._count = path, itertools.count(1)
        # The letter keeps a spreadsheet from reading it as a number.
        self._run = f"r{base64.b32encode(os.urandom(10)).decode().lower()[:12]}-"
        if path.suffix.lower() in (".csv", ".gz") or not _holds_results(path):
            raise OptionError(
                f"A log is JSON Lines, and {path} is something else. Name another file with "
                f"{option('--log')}."
            )
        self.append(b"")

    def new_id(self) -> str:
        return f"{self._run}{next(self._count)}"

    def stamped(self, rows: Rows, request: str | None = None) -> Rows:
        """A row's own `id` stands. Else it takes that of its `request`, with its number."""
        kept, count = dict(rows.kept), len(rows) + len(rows.errors)
        ids = [
            own
            if own not in (None, "")
            else (request and request + f"-{row}" * (count > 1)) or self.new_id()
            for row, own in enumerate(kept.pop("id", [None] * count), 1)
        ]
        if "time" in kept:
            kept["input_time"] = kept.pop("time")
        return replace(rows, kept={"id": ids, "time": [now()] * count, **kept})

    def append(self, lines: bytes) -> None:
        try:
            with open(self.path, "a+b", opener=partial(os.open, mode=_MODE)) as file:
                if lines and (size := file.seek(0, os.SEEK_END)):
                    file.seek(size - 1)  # a kill or a full disk may have torn the last line
                    lines = b"\n" * (file.read(1) != b"\n") + lines
                file.write(lines)
        except OSError as error:
            raise EdgeuqError(
                f"Cannot write {self.path}: {error.strerror or error}. Check its folder and disk."
            ) from error


def _holds_results(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return True
    with path.open("rb") as file:
        start = file.read(2**16)
    return b'{"row": ' in start or b'{"row": '.startswith(start.strip(b"\0\n"))
