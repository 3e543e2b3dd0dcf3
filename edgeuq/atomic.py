"""Files and folders that appear whole or not at all."""

import ctypes
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from edgeuq.errors import EdgeuqError

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2  # RENAME_SWAP on macOS has the same value


def partial_path(path: Path) -> Path:
    """A hidden sibling, so that the final rename stays within one file system."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def write_failure(path: Path, error: OSError) -> EdgeuqError:
    return EdgeuqError(
        f"Cannot write {path}: {error.strerror or error}. Check that its folder exists, "
        "is writable and has free space; earlier files are unchanged."
    )


def refuse_to_overwrite(output: Path | None, *inputs: Path | None) -> None:
    """Stop a result from replacing a file that the command reads, or one in a folder it reads."""
    if output is None or not output.is_file():
        return
    for read in inputs:
        if read is not None and output.resolve().is_relative_to(read.resolve()):
            raise EdgeuqError(
                f"Writing {output} would destroy an input. Name another file with -o."
            )


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Write a file that replaces `path` only when the block ends without an error."""
    if path.is_dir():
        raise EdgeuqError(f"Cannot write {path}: it is a folder. Name a file.")
    if path.exists() and not path.is_file():
        with path.open("wb") as stream:  # /dev/null or a named pipe must not be replaced
            yield stream
        return
    target = path.resolve()
    partial = partial_path(target)
    try:
        with partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(target)
    except OSError as error:
        raise write_failure(path, error) from error
    finally:
        if partial.exists():
            partial.unlink()


def exchange_folders(new: Path, old: Path) -> None:
    """Swap two folders' names: in one step where the system can, else in three renames."""
    names = os.fsencode(new), os.fsencode(old)
    if sys.platform == "linux":
        rename = getattr(ctypes.CDLL(None), "renameat2", None)
        if rename and rename(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _RENAME_EXCHANGE) == 0:
            return
    elif sys.platform == "darwin" and ctypes.CDLL(None).renamex_np(*names, _RENAME_EXCHANGE) == 0:
        return
    aside = old.with_name(f"{old.name}.{secrets.token_hex(4)}.previous")
    old.rename(aside)
    try:
        new.rename(old)
    except BaseException:
        aside.rename(old)
        raise
    aside.rename(new)
