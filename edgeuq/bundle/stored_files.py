"""Checking one file of a bundle, or a link that stands for it, against the manifest."""

import functools
import hashlib
import stat
from pathlib import Path
from typing import NamedTuple

from edgeuq.backports import file_digest
from edgeuq.bundle.manifest import StoredFile
from edgeuq.errors import BundleError

RESTORE = "Copy the bundle again, or export it again."


class Stamp(NamedTuple):
    """What tells a file from its successor. `cp -p` keeps all but the last."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def stamp_of(path: Path) -> Stamp | None:
    """None unless it is a regular file, or leads to one."""
    try:
        found = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(found.st_mode):
        return None
    return Stamp(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def describe_file(path: Path) -> StoredFile:
    with path.open("rb") as stream:
        digest = file_digest(stream, hashlib.sha256()).hex()
    return StoredFile(size=path.stat().st_size, sha256=digest)


@functools.lru_cache(256)
def checksum_at(path: Path, stamp: Stamp) -> str:
    """A command opens a bundle several times, and hashes an unchanged file only once."""
    return describe_file(path).sha256


def check_file(path: Path, stored: StoredFile) -> Stamp:
    """A file is checked by its size. A link could lead to anything, so by its checksum too."""
    try:
        stamp = stamp_of(path)
        if path.is_symlink() and not (
            stamp and stamp.size == stored.size and checksum_at(path, stamp) == stored.sha256
        ):
            # One message for every case, which so tells nothing of a file outside the bundle.
            raise BundleError(
                f"{path} is a link, but not to a file with the size and checksum that the "
                "manifest names. Fetch the bundle's files again, or export it again."
            )
    except OSError as error:
        raise unreadable(path, error) from error
    if stamp is None:
        raise BundleError(f"{path} is missing. {RESTORE}")
    if stamp.size != stored.size:
        raise BundleError(
            f"{path} has {stamp.size:,} bytes, not {stored.size:,}: it is truncated or "
            f"changed. {RESTORE}"
        )
    return stamp


def mismatch(path: Path) -> BundleError:
    return BundleError(
        f"{path} does not match its checksum: it has changed since it was written. {RESTORE}"
    )


def unreadable(path: Path, error: OSError) -> BundleError:
    return BundleError(
        f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
    )
