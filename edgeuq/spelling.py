"""Naming an option in a message: as its reader would write it, and only if they can give it."""

import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_AS_FLAGS = ContextVar("as_flags", default=False)

# Every other flag is its argument's name, with hyphens.
_ARGUMENTS = {
    "-b": "bundle",
    "-n": "n",
    "-o": "output",
    "--format": "output_format",
    "--no-anchor": "anchored",
    "--no-header": "header",
    "--no-policy": "policy",
    "--text": "texts",
}
_SWITCHES = {
    **dict.fromkeys(("early_exit", "force", "keep_top", "per_class", "raw", "trust_pickle"), True),
    "no_auth": True,
    **dict.fromkeys(("anchored", "header", "policy"), False),
}
_OF_READING = {
    *("encoding", "header", "input_format", "keep", "on_error"),
    *("label_column", "pair_column", "text_column", "time_column", "hop"),
}
_UNQUOTED = re.compile(r"[A-Z_]+|[0-9.]+|'.*'")  # a placeholder, a number or a literal

_OFFERED: ContextVar[Collection[str] | None] = ContextVar("offered", default=None)


def option(flag: str, value: object = None) -> str:
    """`--method mc` or `method="mc"`, as whoever reads the message would write it."""
    if _AS_FLAGS.get():
        return flag if value is None else f"{flag} {value}"
    name = _ARGUMENTS.get(flag) or flag.removeprefix("--").replace("-", "_")
    if name in _SWITCHES:
        written = f"{name}={_SWITCHES[name]}"
    elif value is None:
        return f"`ReadOptions.{name}`" if name in _OF_READING else f"`{name}`"
    else:
        written = f"{name}={value}" if _UNQUOTED.fullmatch(str(value)) else f'{name}="{value}"'
    return f"ReadOptions({written})" if name in _OF_READING else written


def option_for_label(flag: str, label: str, value: float) -> str:
    """`--max-miss fault=0.05` or `max_miss={'fault': 0.05}`."""
    if _AS_FLAGS.get():
        return f"{flag} {shlex.quote(f'{label}={value}')}"
    return f"{option(flag).strip('`')}={{{label!r}: {value}}}"


def where_it_arose() -> str:
    return "Add --debug to see where." if _AS_FLAGS.get() else "Its traceback shows where."


def spells_flags() -> bool:
    return _AS_FLAGS.get()


@contextmanager
def spelling_flags(as_flags: bool = True) -> Iterator[None]:
    token = _AS_FLAGS.set(as_flags)
    try:
        yield
    finally:
        _AS_FLAGS.reset(token)


def is_offered(flag: str) -> bool:
    """In Python, `ReadOptions` has them all."""
    flags = _OFFERED.get()
    return flags is None or flag in flags


@contextmanager
def offering(flags: Collection[str]) -> Iterator[None]:
    token = _OFFERED.set(flags)
    try:
        yield
    finally:
        _OFFERED.reset(token)
