"""A copy of a bundle's weights that nothing done to the bundle can change.

ONNX Runtime maps weights from their file, and a method's first use or a fork reads them again, so
they must stay as they were. The copy is named by their checksums and outlasts the process. It is
therefore written once, however often the bundle is loaded, calibrated or moved.
"""

import errno
import hashlib
import mmap
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from edgeuq.atomic import atomic_folder, locked
from edgeuq.bundle.manifest import StoredFile
from edgeuq.bundle.stored_files import describe_file, stamp_of

Content = bytes | mmap.mmap
Listing = Mapping[str, StoredFile]
Source = Callable[[str], Iterable[bytes]]

_ORIGIN = ".origin"  # the path of a manifest that lists these weights, and their checksums
_SEALED_NS = 1_600_000_000 * 10**9  # every kept file has this time, so a later write shows


class Weights:
    """Their contents, and the folder from which a library can map them, if there is one."""

    def __init__(self, contents: Mapping[str, Content], folder: Path | None = None) -> None:
        self.contents = contents
        self._folder = folder
        self._stamps = {name: stamp_of(folder / name) for name in contents} if folder else {}

    @property
    def folder(self) -> Path | None:
        """None once someone has cleared the temporary folder. The contents outlive that."""
        with suppress(OSError):
            folder, stamps = self._folder, self._stamps.items()
            if folder and all(stamp_of(folder / name) == stamp for name, stamp in stamps):
                return folder
        return None


def keep(listing: Listing, source: Source, manifest: Path) -> Weights:
    """The kept copy, which is first written if there is none. Raises OSError where it cannot be."""
    folder = _folder_for(listing)
    for other in folder.parent.glob("[0-9a-f]*"):
        if other != folder and not _is_wanted(other):
            _remove_unless_in_use(other)
    if (weights := _opened(folder, listing)) is None:
        with locked(folder.with_name("writing")):
            if (weights := _opened(folder, listing)) is None:
                _write(folder, listing, source, manifest)
                weights = _opened(folder, listing)
    if weights is None:
        raise OSError(f"{folder} does not keep what is written to it")
    if manifest.exists() and not _is_wanted(folder):  # the bundle has moved
        with suppress(OSError):
            _note_origin(folder, listing, manifest)
    return weights


def drop_if_damaged(listing: Listing) -> None:
    with suppress(OSError):
        folder = _folder_for(listing)
        if any(describe_file(folder / name) != stored for name, stored in listing.items()):
            shutil.rmtree(folder)


def temporary_folder() -> Path:
    # /tmp is often memory, and /var/tmp is meant to be a disk.
    if sys.platform == "linux" and not os.environ.get("TMPDIR") and os.access("/var/tmp", os.W_OK):
        return Path("/var/tmp")
    return Path(tempfile.gettempdir())


def _folder_for(listing: Listing) -> Path:
    user = "kept" if sys.platform == "win32" else os.getuid()  # Windows gives each its own folder
    root = temporary_folder() / f"edgeuq-{user}"
    if not os.path.lexists(root):
        root.mkdir(0o700, exist_ok=True)
    found = root.lstat()
    is_shared = sys.platform != "win32" and (found.st_uid != user or found.st_mode & 0o077)
    if is_shared or not stat.S_ISDIR(found.st_mode):
        raise OSError(f"{root} is not a folder for this user alone")
    sums = sorted((name, stored.sha256) for name, stored in listing.items())
    return root / hashlib.sha256(repr(sums).encode()).hexdigest()[:32]


def _opened(folder: Path, listing: Listing) -> Weights | None:
    contents: dict[str, Content] = {}
    with suppress(FileNotFoundError, BlockingIOError):  # it is missing, or is being removed
        for name, stored in listing.items():
            with (folder / name).open("rb", buffering=0) as stream:
                _lock(stream, is_shared=True)  # the mapping keeps the file open, and so locked
                found = os.fstat(stream.fileno())
                if (found.st_size, found.st_mtime_ns) != (stored.size, _SEALED_NS):
                    return None
                contents[name] = (
                    mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if stored.size else b""
                )
        return Weights(contents, folder)
    return None


def _write(folder: Path, listing: Listing, source: Source, manifest: Path) -> None:
    for partial in folder.parent.glob(".*.partial"):  # of a process that was killed
        shutil.rmtree(partial)
    # Asked first, or a restart loop would write until the disk is full, again and again.
    if shutil.disk_usage(folder.parent).free < sum(each.size for each in listing.values()) + 2**20:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with atomic_folder(folder) as staging:
        for name in listing:
            with (staging / name).open("xb") as stream:
                stream.writelines(source(name))
            os.utime(staging / name, ns=(_SEALED_NS, _SEALED_NS))
        _note_origin(staging, listing, manifest)


def _note_origin(folder: Path, listing: Listing, manifest: Path) -> None:
    sums = [stored.sha256.encode() for stored in listing.values()]
    (folder / _ORIGIN).write_bytes(b"\0".join([os.fsencode(manifest), *sums]))


def _is_wanted(folder: Path) -> bool:
    try:
        manifest, *sums = (folder / _ORIGIN).read_bytes().split(b"\0")
        listed = Path(os.fsdecode(manifest)).read_bytes()
    except OSError:
        return False
    return all(each in listed for each in sums)


def _remove_unless_in_use(folder: Path) -> None:
    with suppress(OSError):
        for path in folder.glob("[!.]*"):
            with path.open("rb", buffering=0) as stream:
                _lock(stream, is_shared=False)
                if sys.platform == "win32":
                    stream.close()  # there, it is the removal of a mapped file that fails
                path.unlink()
        shutil.rmtree(folder)


def _lock(stream: BinaryIO, is_shared: bool) -> None:
    if sys.platform != "win32":
        import fcntl  # `filelock` is slow to import, and has no shared lock on a given file

        fcntl.flock(stream, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
