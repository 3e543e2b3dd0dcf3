"""A copy of a bundle's files that no other program can change.

ONNX Runtime maps weights from their file, and a method's first use or a fork reads them again, so
they must stay as they were. Memory would hold them twice. They lie instead in temporary files that
are open but have no name, which the system frees however the process ends. A file is given a name
only while a library loads it.
"""

import hashlib
import mmap
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from edgeuq.forks import watch_for_forks

IN_MEMORY_BYTES = 2**20  # a smaller file is not worth a descriptor
PIECE_BYTES = 2**23
_PREFIX = "edgeuq-copy-"
_CLAIM = ".claim"


class PrivateCopy:
    """Its methods raise OSError where the temporary folder has no room."""

    def __init__(self, bundle_name: str) -> None:
        self._bundle_name = bundle_name or "bundle"
        self._files: dict[str, bytes | BinaryIO] = {}
        self._checksums: dict[str, str] = {}
        self._scratch: _Scratch | None = None
        self._lock = threading.RLock()
        self._loading = 0
        self._keeps_names = False
        weakref.finalize(self, _close_all, self._files).atexit = False
        watch_for_forks(self)

    def add_file(self, name: str, source: Path, size: int) -> None:
        if size < IN_MEMORY_BYTES:
            with source.open("rb") as stream:
                self._files[name] = stream.read(size)
        else:
            self._create(name, lambda path: shutil.copyfile(source, path))

    def add_pieces(self, name: str, pieces: Iterable[bytes], size: int) -> None:
        if size < IN_MEMORY_BYTES:
            self._files[name] = b"".join(pieces)
        else:
            self._create(name, lambda path: _write(path, pieces))

    def check_room(self) -> None:
        """Files that are held in memory need a folder too, once a library is to load them."""
        self._folder()

    def pieces(self, name: str) -> Iterator[bytes]:
        with self._lock:
            held = self._files[name]
            descriptor = None if isinstance(held, bytes) else os.dup(held.fileno())
        if descriptor is None:
            assert isinstance(held, bytes)
            yield held
            return
        try:
            size = os.fstat(descriptor).st_size
            for start in range(0, size, PIECE_BYTES):
                # Not `read`, whose position is shared with every thread and forked process.
                length = min(PIECE_BYTES, size - start)
                with mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=start) as piece:
                    yield piece[:]
        finally:
            os.close(descriptor)

    def checksum(self, name: str) -> str:
        if name not in self._checksums:
            digest = hashlib.sha256()
            for piece in self.pieces(name):
                digest.update(piece)
            self._checksums[name] = digest.hexdigest()
        return self._checksums[name]

    def path(self, name: str) -> Path:
        """It lasts to the end of `loading`, or if it is asked for outside, as long as the copy."""
        with self._lock:
            self._keeps_names |= not self._loading
            path = self._folder() / name
            if not path.exists():  # a file that has lost its name cannot be given another
                self._create(name, lambda path: _write(path, self.pieces(name)))
            return path

    @contextmanager
    def loading(self) -> Iterator[None]:
        with self._lock:
            self._loading += 1
            try:
                yield
            finally:
                self._loading -= 1
                if self._scratch and not self._loading and not self._keeps_names:
                    self._scratch.remove()
                    self._scratch = None

    def as_in(self, folder: Path, message: str) -> str:
        """A message that names the copy's files, reworded to name those in `folder`."""
        return message.replace(str(self._folder()), str(folder)) if self._scratch else message

    def forked(self) -> None:
        self._lock, self._loading, self._keeps_names = threading.RLock(), 0, False
        if self._scratch:
            self._scratch.leave_to_parent()
            self._scratch = None

    def _folder(self) -> Path:
        if self._scratch is None or not self._scratch.path.is_dir():
            self._scratch = _Scratch()
        (folder := self._scratch.path / self._bundle_name).mkdir(exist_ok=True)
        return folder

    def _create(self, name: str, write: Callable[[Path], object]) -> None:
        path = self._folder() / name
        try:
            write(path)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        if not isinstance(earlier := self._files.get(name), bytes):
            self._files[name] = path.open("rb", buffering=0)
            if earlier is not None:
                earlier.close()


class _Scratch:
    """A folder for this user alone. Its claim tells it from one that a killed process left."""

    def __init__(self) -> None:
        parent = temporary_folder()
        for other in parent.glob(f"{_PREFIX}*"):
            with suppress(OSError):  # it is in use, or another user's
                _remove_if_abandoned(other)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        # A buffer has a lock, which a fork could inherit from a thread that is closing the file.
        self._claim = (self.path / _CLAIM).open("xb", buffering=0)
        self.remove = weakref.finalize(self, _remove, self.path, self._claim)
        with suppress(OSError):  # where nothing can lock, nobody else removes it either
            _lock(self._claim)

    def leave_to_parent(self) -> None:
        self.remove.detach()
        self._claim.close()


def temporary_folder() -> Path:
    # /tmp is often memory, and /var/tmp is meant to be a disk.
    if sys.platform == "linux" and not os.environ.get("TMPDIR") and os.access("/var/tmp", os.W_OK):
        return Path("/var/tmp")
    return Path(tempfile.gettempdir())


def _remove_if_abandoned(folder: Path) -> None:
    if sys.platform != "win32" and folder.lstat().st_uid != os.getuid():
        return
    if not any(path.name != _CLAIM for path in folder.iterdir()):
        return  # its owner may be about to claim it
    if sys.platform == "win32":
        (folder / _CLAIM).unlink(missing_ok=True)  # refused while its owner has it open
    else:
        with (folder / _CLAIM).open("ab") as claim:
            _lock(claim)
    shutil.rmtree(folder)


def _lock(claim: BinaryIO) -> None:
    if sys.platform != "win32":
        import fcntl  # `filelock` takes longer to import than a small bundle does to load

        fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove(folder: Path, claim: BinaryIO) -> None:
    claim.close()
    # Windows keeps the name of an open file. A later copy removes what is left.
    shutil.rmtree(folder, ignore_errors=True)


def _write(path: Path, pieces: Iterable[bytes]) -> None:
    with path.open("wb") as stream:
        stream.writelines(pieces)


def _close_all(files: dict[str, bytes | BinaryIO]) -> None:
    for held in files.values():
        if not isinstance(held, bytes):
            held.close()
