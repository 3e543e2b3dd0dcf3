"""Results as a table for people. Its first rows set the widths, so that the rest can stream."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.tables.results.lines import ResultRows

_SHOWN_FIELDS = (
    *("prediction", "confidence", "uncertainty", "std", "lower", "upper"),
    *("set", "defer", "defer_reason", "novelty", "exit"),
)
_GAP = "  "
_NUMBER_WIDTH = 9  # as in 1.234e-05
_NARROWEST_TEXT, _READABLE = 8, 20
_WIDEST_LABEL = 28


class TerminalTable:
    has_header = True

    def __init__(self, labels: Sequence[str], width: int) -> None:
        self._labels = labels
        self._width = width
        self._shows_text = False
        self._left_out: list[str] = []
        self._columns: list[tuple[int, bool]] = []  # each one's width, and whether it is numeric

    def header(self, results: ResultRows) -> list[str]:
        longest_label = max(map(_width, self._labels), default=0)
        names, numeric, widths = ["row"], [True], [5]
        self._shows_text = results.texts is not None
        if self._shows_text:
            names, numeric, widths = ["row", "text"], [True, False], [5, self._width]
        for name, cells in results.kept.items():
            names.append(name)
            numeric.append(False)
            longest = max((_width(_plain(cell, _WIDEST_LABEL)) for cell in cells), default=0)
            widths.append(min(max(longest, _width(name), _NARROWEST_TEXT), _WIDEST_LABEL))
        for name, _, values in _shown(results, self._labels):
            names.append(name)
            numeric.append(values.dtype.kind in "fiu")
            if values.ndim == 2:
                needed = min(2 * longest_label + 4, _WIDEST_LABEL)
            elif values.dtype.kind in "biuO":
                needed = 0
            else:
                needed = _NUMBER_WIDTH if numeric[-1] else min(longest_label, _WIDEST_LABEL)
            widths.append(max(needed, len(name)))

        for name in _repeats(results.fields) if self._shows_text else ():
            if self._width - sum(widths[2:]) - widths[0] - len(_GAP) * len(widths[1:]) < _READABLE:
                self._left_out.append(name)
                at = len(names) - 1 - names[::-1].index(name)
                del names[at], numeric[at], widths[at]

        # The widest text gives way first. Numbers are never cut.
        flexible = [at for at, is_numeric in enumerate(numeric) if not is_numeric]
        while flexible and sum(widths) + len(_GAP) * (len(widths) - 1) > self._width:
            widest = max(flexible, key=widths.__getitem__)
            if widths[widest] <= _NARROWEST_TEXT:
                break
            widths[widest] -= 1
        self._columns = list(zip(widths, numeric, strict=True))
        return [self._line(names)]

    def scored(self, results: ResultRows) -> list[str]:
        columns: list[Sequence[Any]] = [results.rows]
        columns += [results.texts or []] if self._shows_text else []
        columns += results.kept.values()
        shown = _shown(results, self._labels)
        columns += [self._cells(n, each) for _, n, each in shown if n not in self._left_out]
        return [self._line(cells) for cells in zip(*columns, strict=True)]

    def skipped(self, results: ResultRows, errors: list[str]) -> list[str]:
        return [
            f"{self._line([row])}{_GAP}skipped: {_plain(error, len(error))}"
            for row, error in zip(results.rows, errors, strict=True)
        ]

    def _cells(self, name: str, values: Array) -> list[Any]:
        cells: list[Any] = values.tolist()
        if values.ndim == 2:
            return ["{" + ", ".join(compress(self._labels, cell)) + "}" for cell in cells]
        if values.dtype == bool:
            return ["yes" if cell else "no" for cell in cells]
        if values.dtype.kind == "f":
            digits = 6 if name in ("prediction", "lower", "upper") else 4
            return [f"{cell:#.{digits}g}".removesuffix(".") for cell in cells]
        return cells

    def _line(self, cells: Sequence[Any]) -> str:
        return _GAP.join(
            str(cell).rjust(width) if numeric else _fit(cell, width)
            for cell, (width, numeric) in zip(cells, self._columns, strict=False)
        ).rstrip()


def _shown(results: ResultRows, labels: Sequence[str]) -> Iterator[tuple[str, str, Array]]:
    """Each column's title, field and values. Several targets each have their own."""
    fields = {name: results.fields[name] for name in _SHOWN_FIELDS if name in results.fields}
    by_target = {n: each for n, each in fields.items() if each.ndim == 2 and each.dtype != bool}
    for at, target in enumerate(labels if by_target else ()):
        for name in ("prediction", *(("lower", "upper") if "lower" in by_target else ("std",))):
            if name in by_target:
                title = _plain(target, _WIDEST_LABEL) if name == "prediction" else name
                yield title, name, by_target[name][:, at]
    yield from ((name, name, each) for name, each in fields.items() if name not in by_target)


def _plain(cell: Any, length: int) -> str:
    """The start of a cell, with a space for whatever a terminal would act on instead of show."""
    text = "" if cell is None else str(cell)[: length + 1]
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def _repeats(fields: Mapping[str, Array]) -> Iterator[str]:
    """Columns that others imply, which give way to the text in a narrow terminal."""
    if "defer_reason" in fields:
        yield "defer"
        if np.array_equal(fields.get("uncertainty", 0), fields.get("least_confidence", ())):
            yield "uncertainty"


def _fit(cell: Any, width: int) -> str:
    text = _plain(cell, 2 * width)  # twice, since combining marks take no room
    if _width(text) > width:
        text = text[: width - 3]
        while _width(text) > width - 3:
            text = text[:-1]
        text += "..."
    return text + " " * (width - _width(text))


def _width(text: str) -> int:
    """How many of a terminal's columns a text takes."""
    if text.isascii():
        return len(text)
    marks = sum(unicodedata.category(c) in ("Mn", "Me") for c in text)
    return len(text) - marks + sum(unicodedata.east_asian_width(c) in "WF" for c in text)
