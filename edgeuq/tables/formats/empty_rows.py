"""Rows whose cells are all empty. Between others they are missing rows; at the end, padding."""

from edgeuq.errors import warn
from edgeuq.spelling import is_offered, option

_MOST_WARNINGS = 5


class EmptyRows:
    """Holds such rows back until another row follows them."""

    def __init__(self, skips: bool, unit: str = "Line") -> None:
        self._skips = skips
        self._unit = unit
        self._first = self._last = self._warnings = 0
        self.held = 0

    def hold(self, line: int) -> None:
        self._first = self._first if self.held else line
        self._last = line
        self.held += 1

    def release(self, position: int) -> dict[int, str]:
        """The broken rows that they become, from this position in a block on."""
        count, self.held = self.held, 0
        if self._skips:
            return dict.fromkeys(range(position, position + count), "it is empty. Fill it in")
        if count and self._warnings < _MOST_WARNINGS:
            self._warnings += 1
            warn(self._warning())
        return {}

    def _warning(self) -> str:
        lines = f"{self._unit} {self._first} has"
        if self._last > self._first:
            lines = f"{self._unit}s {self._first} to {self._last} have"
        text = f"{lines} only empty cells. Such a row is passed over, and gets no row number."
        if is_offered("--on-error"):
            text += f" With {option('--on-error', 'skip')}, it keeps its place as an error."
        return text + " Further ones are not named." * (self._warnings == _MOST_WARNINGS)
