"""The error and the warning that edgeuq raises on purpose."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# ONNX Runtime puts a status, a source file and a C++ signature before what went wrong.
_RUNTIME_PREAMBLE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Status Message: |/\S+\.(?:cc|h):\d+ [^(\n]*\([^)\n]*\) ?"
)


class EdgeuqError(Exception):
    """Bad input or a failed step. The message names the cause and the remedy."""


class EdgeuqWarning(UserWarning):
    """Something that changes how a result should be read, such as truncated text."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import into the command that installs the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise EdgeuqError(
            f"{purpose} needs the package '{error.name}', which is not installed. "
            f'In your edgeuq checkout, run: pip install ".[{extra}]"'
        ) from error


def first_line(error: BaseException, limit: int = 300) -> str:
    """The gist of another library's error, short enough to quote in one of ours."""
    lines = _RUNTIME_PREAMBLE.sub("", str(error)).strip().splitlines()
    return lines[0][:limit].rstrip(". ") if lines else type(error).__name__


class BadRowError(EdgeuqError):
    """One row cannot be scored. A caller that knows the row's number in a file can say so."""

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(position, reason)
        self.position = position
        self.reason = reason

    def __str__(self) -> str:
        return f"Row {self.position + 1}: {self.reason}"
