"""Files and folders that appear whole or not at all."""

import ctypes
import errno
import glob
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from edgeuq.errors import EdgeuqError, OptionError
from edgeuq.spelling import option

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2  # RENAME_SWAP on macOS has the same value
_TOKEN_BYTES = 4
_ANY_TOKEN = "[0-9a-f]" * 2 * _TOKEN_BYTES


def refuse_to_overwrite(output: Path | None, *inputs: Path | None) -> None:
    """Stop a result from replacing a file that the command reads, or one in a folder it reads."""
    if output is None or not output.is_file():
        return
    for read in inputs:
        if read is not None and output.resolve().is_relative_to(read.resolve()):
            raise OptionError(
                f"Writing {output} would destroy an input. Name another file with {option('-o')}."
            )


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Write a file that replaces `path` only when the block ends without an error.

    It keeps the permissions of the file that it replaces.
    """
    with _explaining_failure(path):
        if path.is_dir():
            raise EdgeuqError(f"Cannot write {path}: it is a folder. Name a file.")
        is_special = path.exists() and not path.is_file()
    if is_special:
        with path.open("wb") as stream:  # /dev/null or a named pipe must not be replaced
            yield stream
        return
    refuse_mount_point(path)
    target = path.resolve()
    partial = partial_path(target)
    try:
        with _explaining_failure(path):
            # Private from the start: whoever had opened it could go on reading.
            mode = 0o600 if target.exists() else 0o666
            with open(partial, "xb", opener=lambda name, how: os.open(name, how, mode)) as stream:
                copy_access(target, partial)
                yield stream
                stream.flush()
                _sync(stream.fileno())
            partial.replace(target)
    finally:
        with suppress(OSError):
            partial.unlink()
    _sync_names(target.parent)


class GrowingFile:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._path, self._stack = path, stack
        self._replacing = stack.enter_context(ExitStack())
        self._stream, self._has_name = self._replacing.enter_context(atomic_file(path)), False
        self.isatty = self._stream.isatty

    def write(self, content: bytes) -> None:
        with _explaining_failure(self._path):
            self._stream.write(content)
            self._stream.flush()
            if not self._has_name and Path(self._stream.name) != self._path:
                self._replacing.close()
                self._stream = self._stack.enter_context(self._path.open("ab"))
                self.isatty = self._stream.isatty
            self._has_name = True


@contextmanager
def growing_file(path: Path) -> Iterator[GrowingFile]:
    """It replaces `path` with its first write, and every write goes straight to the system."""
    with ExitStack() as stack:
        yield GrowingFile(path, stack)


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """Give an empty folder that then takes the place of `target`. Use it inside `sole_writer`."""
    partial = partial_path(target)
    try:
        # On Windows, mode 700 sets an access list that no later mode takes back.
        partial.mkdir(0o700 if target.exists() and sys.platform != "win32" else 0o777)
        yield partial
        for path in partial.iterdir():
            with path.open("rb+") as stream:
                _sync(stream.fileno())
            copy_access(target / path.name, path)
        copy_access(target, partial)
        _sync_names(partial)
        if not target.exists():
            partial.rename(target)
        elif not _exchanged_in_one_step(partial, target):
            _exchange_by_renames(partial, target)
        _sync_names(target.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Wait for a folder's other writers, and clear up after any that was killed."""
    with _explaining_failure(folder), locked(folder):
        _recover(folder)
        yield


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    from filelock import FileLock  # slow to import, and scoring seldom locks

    # Beside the folder, not in it, so that it outlasts an exchange.
    lock = folder.with_name(f".{folder.name}.lock")
    folder.parent.stat()  # the lock would make a mistyped folder
    with FileLock(lock):
        try:
            yield
        finally:
            with suppress(OSError):  # a waiter notices the unlinked file, and locks a new one
                lock.unlink()


def refuse_mount_point(path: Path) -> None:
    """Before the work is done, since no rename can replace one."""
    if os.path.ismount(path.resolve()):
        raise _mounted(path)


def _mounted(path: Path) -> EdgeuqError:
    return EdgeuqError(
        f"Cannot write {path}: it is a mount point, which cannot be replaced in one step. Mount "
        "the folder that holds it instead. Earlier files are unchanged."
    )


def set_aside(folder: Path) -> list[Path]:
    """Where a folder lies if its writer was killed amid an exchange by renames."""
    return list(folder.parent.glob(f"{glob.escape(folder.name)}.{_ANY_TOKEN}.previous"))


def partial_files(folder: Path) -> list[Path]:
    """The files in a folder that `atomic_file` is writing, or was killed at."""
    return [path for path in folder.glob(f".*.{_ANY_TOKEN}.partial") if path.is_file()]


def _recover(folder: Path) -> None:
    for previous in set_aside(folder):
        previous.rename(partial_path(folder) if folder.exists() else folder)
    for partial in list(folder.parent.glob(f".{glob.escape(folder.name)}.{_ANY_TOKEN}.partial")):
        shutil.rmtree(partial, ignore_errors=True)


def copy_access(old: Path, new: Path) -> None:
    """Give what replaces a file or a folder its mode and, as far as allowed, its owners."""
    try:
        status = old.stat()
    except OSError:
        return
    if sys.platform != "win32":
        for owners in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, *owners)
    with suppress(OSError):  # FAT and some network file systems have no modes
        new.chmod(stat.S_IMODE(status.st_mode))


def partial_path(path: Path) -> Path:
    """A hidden sibling, so that the final rename stays within one file system."""
    return path.with_name(f".{path.name}.{secrets.token_hex(_TOKEN_BYTES)}.partial")


def _exchanged_in_one_step(new: Path, old: Path) -> bool:
    names = os.fsencode(new), os.fsencode(old)
    if sys.platform == "linux":
        rename = getattr(ctypes.CDLL(None), "renameat2", None)
        return bool(
            rename and not rename(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _RENAME_EXCHANGE)
        )
    return sys.platform == "darwin" and not ctypes.CDLL(None).renamex_np(*names, _RENAME_EXCHANGE)


def _exchange_by_renames(new: Path, old: Path) -> None:
    aside = old.with_name(f"{old.name}.{secrets.token_hex(_TOKEN_BYTES)}.previous")
    try:
        old.rename(aside)
        new.rename(old)
    finally:
        if aside.exists():
            aside.rename(new if old.exists() else old)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # where that stops at the drive's cache
        import fcntl

        with suppress(OSError):  # not every file system can
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _sync_names(folder: Path) -> None:
    """Put a folder's renames on the disk, so that a power cut keeps their order."""
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_closed = error.errno in (errno.EACCES, errno.EROFS) and os.path.ismount(path)
        if is_closed or error.errno in (errno.EBUSY, errno.EXDEV):
            raise _mounted(path) from error
        raise EdgeuqError(
            f"Cannot write {path}: {error.strerror or error}. Check that its folder exists, "
            "is writable and has free space; earlier files are unchanged."
        ) from error
