"""The errors and the warning that edgeuq raises on purpose."""

import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# ONNX Runtime puts a status, a source file and a C++ signature before what went wrong.
_RUNTIME_PREAMBLE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Status Message: |/\S+\.(?:cc|h):\d+ [^(\n]*\([^)\n]*\) ?"
)
_FROM_PYTHON_3_11 = ("export", "ray")  # Transformers and Ray have left 3.10 behind
_HELD: ContextVar[list[str] | None] = ContextVar("held_warnings", default=None)


class EdgeuqError(Exception):
    """Bad input or a failed step. The message names the cause and the remedy."""


class RowError(EdgeuqError):
    """The data cannot be read or scored. Where one row is at fault, `row` is its number, from 1."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


class BundleError(EdgeuqError):
    """The bundle is missing, damaged, too new, or has changed since it was opened."""


class DeviceError(EdgeuqError):
    """The device or ONNX Runtime is not installed, does not load, or fails while it runs."""


class OptionError(EdgeuqError):
    """An option is out of range, contradicts another, or asks for what this bundle cannot give."""


class BadRowError(RowError):
    """One row of a batch cannot be scored. `Rows.named` gives it its number in the file."""

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(f"Row {position + 1}: {reason}", position + 1)
        self.position = position
        self.reason = reason
        self.reasons: Mapping[int, str] = {position: reason}

    def __reduce__(self) -> tuple[Any, ...]:
        return BadRowError, (self.position, self.reason)


class BadRowsError(BadRowError):
    """Reads as the first bad row's error, and holds every other's."""

    def __init__(self, reasons: Mapping[int, str]) -> None:
        super().__init__(min(reasons), reasons[min(reasons)])
        self.reasons = reasons


class EdgeuqWarning(UserWarning):
    """Something that changes how a result should be read, such as truncated text."""


def warn(message: str) -> None:
    """The one way to warn. It points at the caller's own line, however deep the cause lies."""
    if (held := _HELD.get()) is not None:
        held.append(message)
        return
    outside = (
        level
        for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe()), 1)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("edgeuq", "contextlib")
    )
    warnings.warn(message, EdgeuqWarning, stacklevel=next(outside, 1))  # noqa: TID251


@contextmanager
def holding_warnings() -> Iterator[list[str]]:
    """This thread's go into the list instead. `catch_warnings` would change every thread's."""
    held: list[str] = []
    token = _HELD.set(held)
    try:
        yield held
    finally:
        _HELD.reset(token)


@contextmanager
def needs_extra(extra: str, purpose: str, kind: type[EdgeuqError] = EdgeuqError) -> Iterator[None]:
    """Turn a failed import into the command that installs the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        is_too_old = extra in _FROM_PYTHON_3_11 and sys.version_info < (3, 11)
        python = ", with Python 3.11 or later" if is_too_old else ""
        raise kind(
            f"{purpose} needs the package '{error.name}', which is not installed. "
            f'In your edgeuq checkout{python}, run: pip install ".[{extra}]"'
        ) from error


def first_line(error: BaseException, limit: int = 300) -> str:
    """The gist of another library's error, short enough to quote in one of ours."""
    lines = _RUNTIME_PREAMBLE.sub("", str(error)).strip().splitlines()
    return lines[0][:limit].rstrip(". ") if lines else type(error).__name__
