"""Finding a bundle, and opening it without trusting it."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from edgeuq.atomic import set_aside
from edgeuq.bundle.consistency import first_fault
from edgeuq.bundle.decoding import NewerFormatError, decode_document
from edgeuq.bundle.manifest import FORMAT, FORMAT_VERSION, Manifest, StoredFile
from edgeuq.errors import BundleError, EdgeuqError, first_line
from edgeuq.limits import MAX_MANIFEST_BYTES
from edgeuq.spelling import option

MANIFEST_FILE = "manifest.json"
SUFFIX = ".edgeuq"
BundlePath = str | os.PathLike[str] | None

_RESTORE = "Copy the bundle again, or export it again."
_Stamp = tuple[int, int]  # a file's inode and time of change, which tell it from a successor


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    _stamps: dict[str, _Stamp]

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def weights_id(self) -> str:
        """Identifies the exported graphs and tokenizer, whatever has been fitted since."""
        manifest = self.manifest
        graphs = [stage for encoder in manifest.encoders for stage in encoder.stages]
        names = [graph.file for graph in (*graphs, *manifest.heads["softmax"].graphs)]
        names += [f"{name}.data" for name in names] + ["tokenizer.json"]
        sums = [manifest.files[name].sha256 for name in names if name in manifest.files]
        return hashlib.sha256(repr(sums).encode()).hexdigest()[:16]

    def path(self, name: str) -> Path:
        """A file of the bundle, as it was when the bundle was opened."""
        try:
            is_same = _stamp(self.folder / name, self.manifest.files[name]) == self._stamps[name]
        except EdgeuqError:
            is_same = False
        if not is_same:
            raise BundleError(f"{self.folder} was updated or replaced while in use. Load it again.")
        return self.folder / name

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """As `path`, and checked again afterwards, since a writer may come in between."""
        path = self.path(name)
        try:
            yield path
        finally:
            self.path(name)

    def verify(self) -> None:
        for name, stored in self.manifest.files.items():
            with self.reading(name) as path:
                found = describe_file(path)
            if found != stored:
                raise BundleError(
                    f"{path} does not match its checksum: it has changed since it was written. "
                    f"{_RESTORE}"
                )


def describe_file(path: Path) -> StoredFile:
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return StoredFile(size=path.stat().st_size, sha256=digest)


def find_bundle(named: BundlePath = None) -> Path:
    """The bundle that was named, else $EDGEUQ_BUNDLE, else the only one in this folder."""
    if named := named or os.environ.get("EDGEUQ_BUNDLE"):
        return Path(named)
    found = sorted(path for path in Path().glob(f"*{SUFFIX}") if path.is_dir())
    if not found:
        raise BundleError(
            f"There is no *{SUFFIX} bundle in this folder. Name one with "
            f"{option('-b', 'BUNDLE')}, or make one with: edgeuq export SOURCE"
        )
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise BundleError(
            f"This folder has several bundles ({names}). Choose one with {option('-b', 'BUNDLE')}."
        )
    return found[0]


def open_bundle(named: BundlePath = None) -> Bundle:
    """Read the manifest and check each file's size. `Bundle.verify` checks their contents."""
    folder = find_bundle(named).absolute()
    while True:  # readers take no lock, so one that a writer overtakes starts again
        content = _manifest_content(folder)
        try:
            bundle = _check_files(folder, content)
        except EdgeuqError:
            if _manifest_content(folder) == content:
                raise
        else:
            if _manifest_content(folder) == content:
                return bundle


def parse_manifest(content: bytes) -> Manifest:
    """Raises ValueError, with the cause as a clause."""
    if len(content) > MAX_MANIFEST_BYTES:
        raise ValueError(f"it is larger than {MAX_MANIFEST_BYTES:,} bytes")
    manifest = decode_document(Manifest, content, FORMAT, FORMAT_VERSION, "an edgeuq manifest")
    if fault := first_fault(manifest):
        raise ValueError(fault)
    return manifest


def _manifest_content(folder: Path) -> bytes:
    path = folder / MANIFEST_FILE
    try:
        if not folder.exists():
            remedy = "Check the path, or make it with: edgeuq export SOURCE -o BUNDLE"
            for previous in set_aside(folder):
                remedy = f"Rename {previous.name} back to it, if no export is running."
            raise BundleError(f"The bundle {folder} does not exist. {remedy}")
        _refuse_link(path)
        if not path.is_file():
            raise BundleError(
                f"{folder} is not a bundle: it has no {MANIFEST_FILE}. "
                "Name a folder that `edgeuq export` wrote."
            )
        with path.open("rb") as stream:
            return stream.read(min(os.fstat(stream.fileno()).st_size, MAX_MANIFEST_BYTES + 1))
    except OSError as error:
        raise _unreadable(path, error) from error


def _check_files(folder: Path, content: bytes) -> Bundle:
    try:
        manifest = parse_manifest(content)
    except NewerFormatError as error:
        raise BundleError(
            f"Cannot read {folder}: {error}. "
            "Upgrade edgeuq, or export the model again with this version."
        ) from error
    except ValueError as error:
        path = folder / MANIFEST_FILE
        raise BundleError(f"Cannot read {path}: {first_line(error)}. {_RESTORE}") from error
    stamps = {name: _stamp(folder / name, stored) for name, stored in manifest.files.items()}
    return Bundle(folder, manifest, stamps)


def _stamp(path: Path, stored: StoredFile) -> _Stamp:
    try:
        _refuse_link(path)
        if not path.is_file():
            raise BundleError(f"{path} is missing. {_RESTORE}")
        status = path.stat()
    except OSError as error:
        raise _unreadable(path, error) from error
    if status.st_size != stored.size:
        raise BundleError(
            f"{path} has {status.st_size:,} bytes, not {stored.size:,}: it is truncated or "
            f"changed. {_RESTORE}"
        )
    return status.st_ino, status.st_mtime_ns


def _refuse_link(path: Path) -> None:
    if path.is_symlink():
        raise BundleError(
            f"{path} is a link, and a bundle may not reach outside its folder. "
            "Copy the bundle with its links followed (cp -rL)."
        )


def _unreadable(path: Path, error: OSError) -> EdgeuqError:
    return BundleError(
        f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
    )
