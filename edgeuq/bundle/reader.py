"""Finding a bundle, and opening it without trusting it."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from edgeuq.atomic import set_aside
from edgeuq.bundle.documents import NewerFormatError, decode_document
from edgeuq.bundle.manifest import FORMAT, Manifest, first_fault
from edgeuq.bundle.private_copy import PIECE_BYTES, PrivateCopy
from edgeuq.bundle.stored_files import (
    RESTORE,
    Stamp,
    check_file,
    checksum_at,
    describe_file,
    mismatch,
    stamp_of,
    unreadable,
)
from edgeuq.errors import BundleError, EdgeuqError, first_line, warn
from edgeuq.limits import MAX_MANIFEST_BYTES
from edgeuq.spelling import option

MANIFEST_FILE = "manifest.json"
SUFFIX = ".edgeuq"
BundlePath = str | os.PathLike[str] | None

_ALWAYS_HASHED_BYTES = 2**24  # a few hundredths of a second
_COPYING_NS = 600 * 10**9  # a slow copy of a whole bundle may write its manifest this much earlier
_ATTEMPTS = 8
_MAKE_ROOM = "Set TMPDIR to a folder that is writable and has room for it."


class OvertakenError(BundleError):
    """A writer changed the folder after its manifest was read."""


class Bundle:
    """One version of a bundle. It is read from its folder until `hold` makes it a snapshot."""

    def __init__(self, folder: Path, manifest_content: bytes, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest_content = manifest_content
        self.manifest = manifest
        self.version = version_of(manifest_content)
        self._stamps: dict[str, Stamp] = {}
        self._copy: PrivateCopy | None = None
        self._tried_to_hold = False
        self._trusted: set[str] = set()  # held files that are used without being hashed

    @classmethod
    def in_folder(cls, folder: Path, manifest_content: bytes) -> "Bundle":
        bundle = cls(folder, manifest_content, _parsed(folder, manifest_content))
        files = bundle.manifest.files
        bundle._stamps = {name: check_file(folder / name, files[name]) for name in files}
        return bundle

    @classmethod
    def from_pieces(
        cls, folder: Path, manifest_content: bytes, files: Mapping[str, Iterable[bytes]]
    ) -> "Bundle":
        """A snapshot that another process sent. Nothing need be at `folder`."""
        bundle = cls(folder, manifest_content, _parsed(folder, manifest_content))
        bundle._copy, bundle._tried_to_hold = PrivateCopy(bundle.name), True
        with bundle._needing_room():
            for name, stored in bundle.manifest.files.items():
                bundle._copy.add_pieces(name, files[name], stored.size)
        bundle._copy.add_pieces(MANIFEST_FILE, [manifest_content], 0)
        bundle._trusted = bundle._large_files()
        return bundle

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

    @property
    def places(self) -> list[Path]:
        """What no result may overwrite: the folder, and its files, wherever links lead."""
        return [self.folder, *(self.folder / n for n in (MANIFEST_FILE, *self.manifest.files))]

    def hold(self) -> None:
        """Take a private copy, from which all is read from now on, whatever befalls the folder."""
        if self._tried_to_hold:
            return
        copy, files = PrivateCopy(self.name), self.manifest.files
        try:
            # Fitted parts first: they are small, and the likeliest to be replaced meanwhile.
            for name in sorted(files, key=lambda name: files[name].size):
                with self._unchanged(name) as path:
                    _check_readable(path)
                    copy.add_file(name, path, files[name].size)
            copy.add_pieces(MANIFEST_FILE, [self.manifest_content], 0)
            copy.check_room()
        except OSError as error:
            warn(
                f"Cannot keep a temporary copy of {self.name}: {error.strerror or error}. It is "
                f"read from its folder, which must not change while it is in use. {_MAKE_ROOM}"
            )
        else:
            self._copy, self._trusted = copy, self._large_files() - self._newer_than_manifest()
        self._tried_to_hold = True

    @contextmanager
    def loading(self) -> Iterator[None]:
        """For libraries that read the files at once. A snapshot then leaves no names on disk."""
        if self._copy is None:
            yield
            return
        with self._copy.loading():
            try:
                yield
            except EdgeuqError as error:
                error.args = (self._copy.as_in(self.folder, str(error)),)
                raise

    def path(self, name: str) -> Path:
        """A file as it was when the bundle was opened. A graph has its weights beside it."""
        if self._copy is None:
            with self._unchanged(name) as path:
                return path
        with self._needing_room():
            for each in (*self._weights_of(name), name):
                if each not in self._trusted:
                    self._check_held(each)
                path = self._copy.path(each)
        return path

    def whole_folder(self) -> Path:
        """A folder from which another process can open this same version."""
        if self._copy is None:
            return self.folder
        with self._needing_room():
            return [self._copy.path(n) for n in (*self.manifest.files, MANIFEST_FILE)][-1].parent

    def pieces(self, name: str) -> Iterator[bytes]:
        """A file's content as it was when the bundle was opened, without a check of its sum."""
        if self._copy is not None:
            yield from self._copy.pieces(name)
            return
        with self._unchanged(name) as path:
            try:
                with path.open("rb") as stream:
                    yield from iter(lambda: stream.read(PIECE_BYTES), b"")
            except OSError as error:
                raise unreadable(path, error) from error

    def read(self, name: str) -> bytes:
        return b"".join(self.pieces(name))

    def verify(self) -> None:
        for name, stored in self.manifest.files.items():
            if self._copy is not None:
                self._check_held(name)
                continue
            with self._unchanged(name) as path:
                _check_readable(path)
                found = describe_file(path)
            if found != stored:
                raise mismatch(path)

    def is_stale(self) -> bool:
        """Whether the folder now holds anything else. Only files that were touched are read."""
        try:
            return _manifest_content(self.folder) != self.manifest_content or not all(
                map(self._is_still_there, self.manifest.files)
            )
        except (EdgeuqError, OSError):
            return True

    def _is_still_there(self, name: str) -> bool:
        path, stored = self.folder / name, self.manifest.files[name]
        if (stamp := stamp_of(path)) is None or stamp.size != stored.size:
            return False
        if stamp == self._stamps.get(name):
            return True
        return self._copy is not None and checksum_at(path, stamp) == self._copy.checksum(name)

    @contextmanager
    def _unchanged(self, name: str) -> Iterator[Path]:
        """Checked before and after, since a writer may come in between."""

        def check() -> None:
            try:
                is_same = stamp_of(self.folder / name) == self._stamps[name]
            except OSError:
                is_same = False
            if not is_same:
                raise OvertakenError(
                    f"{self.folder} was updated or replaced while in use. Load it again."
                )

        check()
        try:
            yield self.folder / name
        finally:
            check()

    @contextmanager
    def _needing_room(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BundleError(
                f"Cannot write a temporary copy of {self.name}: {error.strerror or error}. "
                f"{_MAKE_ROOM}"
            ) from error

    def _check_held(self, name: str) -> None:
        assert self._copy is not None
        if self._copy.checksum(name) != self.manifest.files[name].sha256:
            raise mismatch(self.folder / name)

    def _weights_of(self, name: str) -> list[str]:
        """Only a graph's own bytes say which files it refers to, and a device cannot parse them."""
        weights = self.manifest.files.keys() - self.manifest.named_files()
        if not weights or name not in {graph.file for graph in self.manifest.graphs()}:
            return []
        graph = self.read(name)
        return [each for each in sorted(weights) if each.encode() in graph]

    def _large_files(self) -> set[str]:
        files = self.manifest.files
        return {name for name in files if files[name].size > _ALWAYS_HASHED_BYTES}

    def _newer_than_manifest(self) -> set[str]:
        """Writers put the manifest last, so these may be of another bundle that is half copied."""
        written = stamp_of(self.folder / MANIFEST_FILE)
        latest = written.modified_ns + _COPYING_NS if written else 0
        return {name for name, stamp in self._stamps.items() if stamp.modified_ns > latest}


def version_of(manifest_content: bytes) -> str:
    """The manifest holds every other file's checksum, so its own stands for the whole bundle."""
    return hashlib.sha256(manifest_content).hexdigest()[:16]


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
            bundle = Bundle.in_folder(folder, content)
        except EdgeuqError:
            if _manifest_content(folder) == content:
                raise
        else:
            if _manifest_content(folder) == content:
                return bundle


def open_snapshot(named: BundlePath = None) -> Bundle:
    """Open and hold a bundle, starting again if a writer comes in between."""
    for _ in range(_ATTEMPTS - 1):
        with suppress(OvertakenError):
            return _held(open_bundle(named))
    return _held(open_bundle(named))


def _held(bundle: Bundle) -> Bundle:
    bundle.hold()
    return bundle


def parse_manifest(content: bytes) -> Manifest:
    """Raises ValueError, with the cause as a clause."""
    if len(content) > MAX_MANIFEST_BYTES:
        raise ValueError(f"it is larger than {MAX_MANIFEST_BYTES:,} bytes")
    manifest = decode_document(Manifest, content, FORMAT, "an edgeuq manifest")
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
        if not path.is_file():
            if path.is_symlink():
                raise BundleError(
                    f"{path} is a link, but not to a file. Fetch the bundle's files again."
                )
            raise BundleError(
                f"{folder} is not a bundle: it has no {MANIFEST_FILE}. "
                "Name a folder that `edgeuq export` wrote."
            )
        with path.open("rb") as stream:
            return stream.read(min(os.fstat(stream.fileno()).st_size, MAX_MANIFEST_BYTES + 1))
    except OSError as error:
        raise unreadable(path, error) from error


def _parsed(folder: Path, content: bytes) -> Manifest:
    try:
        return parse_manifest(content)
    except NewerFormatError as error:
        raise BundleError(
            f"Cannot read {folder}: {error}. "
            "Upgrade edgeuq, or export the model again with this version."
        ) from error
    except ValueError as error:
        path = folder / MANIFEST_FILE
        # No cause is chained: the parser's holds the file, and a link may lead to any file.
        raise BundleError(f"Cannot read {path}: {first_line(error)}. {RESTORE}") from None


def _check_readable(path: Path) -> None:
    try:
        path.open("rb").close()
    except OSError as error:
        raise unreadable(path, error) from error
