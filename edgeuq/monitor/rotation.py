"""Logs that grow and are rotated: each result once, and the oldest first."""

import glob
import hashlib
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from edgeuq.errors import RowError, holding_warnings
from edgeuq.monitor.logs import Record, read_results
from edgeuq.monitor.state import Bookmark

Bookmarks = tuple[Bookmark, ...]

_MOST_BOOKMARKS = 100
_ROTATED = re.compile(r"(.+?)(?:\.(\d{1,4})|[-_.](\d[-_\d]{7,}))?(?:\.gz)?", re.S)


def oldest_first(paths: Sequence[Path]) -> list[Path]:
    """Of one log, `log.2.gz` comes before `log.1`, and an earlier date before a later one."""
    parts = {path: _ROTATED.fullmatch(str(path)).groups("") for path in paths}  # type: ignore[union-attr]
    logs = list(dict.fromkeys(log for log, _, _ in parts.values()))

    def age(path: Path) -> tuple[int, int, str]:
        log, number, date = parts[path]
        return logs.index(log), -int(number or 0), date or "now"

    return sorted(parts, key=age)


def read_unread(
    paths: Sequence[Path], encoding: str, marks: Bookmarks, label_column: str, may_grow: bool
) -> Iterator[tuple[list[Record], Bookmarks]]:
    """A file is known by its results, whatever it is called by now."""
    ending = f" {label_column}" * bool(label_column)
    files = [
        each for path in paths for each in (*_rotated_since(path, encoding, marks, ending), path)
    ]
    for path in oldest_first(files):
        if not path.is_file():  # a pipe, or a mistake that the reader explains
            yield from ((block, marks) for block in read_results(path, encoding))
            continue
        # A file that was read without its labels still has those to give.
        name, usable = f"{path.resolve()}{ending}", [m for m in marks if m.name.endswith(ending)]
        earlier = _reached(path, encoding, usable, may_grow)
        others = tuple(mark for mark in marks if mark is not earlier)[1 - _MOST_BOOKMARKS :]
        done = earlier.results if earlier else 0
        for block, count, first in _counted(path, encoding, may_grow):
            if count > done:
                mark = Bookmark(name=name, results=count, first=first, last=_hash(block[-1]))
                yield block[max(done - count, -len(block)) :], (marks := (*others, mark))


def _counted(
    path: Path, encoding: str, may_grow: bool
) -> Generator[tuple[list[Record], int, str], None, None]:
    """Each block, the results up to its end, and the hash of the file's first."""
    count, first = 0, ""
    for block in read_results(path, encoding, may_grow):
        count, first = count + len(block), first or _hash(block[0])
        yield block, count, first


def _reached(
    path: Path, encoding: str, marks: Sequence[Bookmark], may_grow: bool
) -> Bookmark | None:
    """The furthest of those that lie in this file."""
    found = None
    with holding_warnings(), closing(_counted(path, encoding, may_grow)) as blocks:
        for block, count, first in blocks if marks else ():
            ahead = [m for m in marks if m.first == first and m.results > count - len(block)]
            for mark in sorted(ahead, key=lambda each: each.results):
                if mark.results <= count and _hash(block[mark.results - count - 1]) == mark.last:
                    found = mark
            if all(mark.results <= count for mark in ahead):
                break
    return found


def _rotated_since(path: Path, encoding: str, marks: Bookmarks, ending: str) -> list[Path]:
    """The file that had this name when it was last read, and all that have had it since."""
    firsts = [mark.first for mark in marks if mark.name == f"{path.resolve()}{ending}"][-1:]
    if not firsts or _first(path, encoding) in firsts:
        return []
    alike = path.parent.glob(f"{glob.escape(path.name)}?*")
    older = oldest_first([each for each in alike if _ROTATED.fullmatch(each.name)[1] == path.name])  # type: ignore[index]
    for at in reversed(range(len(older))):
        if _first(older[at], encoding) in firsts:
            return older[at:]
    return []


def _first(path: Path, encoding: str) -> str | None:
    with suppress(RowError), holding_warnings(), closing(_counted(path, encoding, True)) as blocks:
        return next((first for _, _, first in blocks), None)
    return None


def _hash(record: Record) -> str:
    return hashlib.sha256(ascii(record).encode()).hexdigest()[:16]
