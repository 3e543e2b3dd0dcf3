"""Finding a bundle, and opening it without trusting it."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from edgeuq.atomic import set_aside
from edgeuq.bundle.documents import NewerFormatError, decode_document
from edgeuq.bundle.kept_weights import Content, Source, Weights, drop_if_damaged, keep
from edgeuq.bundle.manifest import FORMAT, Manifest, StoredFile, first_fault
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
_PIECE_BYTES = 2**23


class OvertakenError(BundleError):
    """A writer changed the folder after its manifest was read."""


class StoredGraph(NamedTuple):
    name: str
    content: bytes
    weights: Weights


class Bundle:
    """One version of a bundle. It is read from its folder until `hold` makes it a snapshot."""

    def __init__(self, folder: Path, manifest_content: bytes, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest_content = manifest_content
        self.manifest = manifest
        self.version = version_of(manifest_content)
        self._stamps: dict[str, Stamp] = {}
        self._held: dict[str, Content] = {}
        self._weights: Weights | None = None

    @classmethod
    def in_folder(cls, folder: Path, manifest_content: bytes) -> "Bundle":
        bundle = cls(folder, manifest_content, _parsed(folder, manifest_content))
        files = bundle.manifest.files
        bundle._stamps = {name: check_file(folder / name, files[name]) for name in files}
        return bundle

    @classmethod
    def from_pieces(cls, folder: Path, manifest_content: bytes, source: Source) -> "Bundle":
        """A snapshot that another process sent. Nothing need be at `folder`."""
        bundle = cls(folder, manifest_content, _parsed(folder, manifest_content))
        bundle._take(source)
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

    def hold(self, *, verify: bool = False) -> None:
        """From now on, all is read from memory or the kept weights, whatever befalls the folder."""
        if self._weights is not None:
            return
        newer = self._newer_than_manifest()
        for name, stored in self._weight_files.items():
            if verify or stored.size <= _ALWAYS_HASHED_BYTES or name in newer:
                self._check_in_folder(name)
        self._take(self._pieces_in_folder)
        for name in self.manifest.named_files() if verify else ():
            self.checked(name)

    def _take(self, source: Source) -> None:
        def checked(name: str) -> Iterator[bytes]:
            if name in self._stamps:  # first, or a restart loop would copy a damaged file each time
                self._check_in_folder(name)
            digest = hashlib.sha256()
            for piece in source(name):
                digest.update(piece)
                yield piece
            if digest.hexdigest() != listing[name].sha256:
                raise mismatch(self.folder / name)

        # The small files first: fitted parts are the likeliest to be replaced meanwhile.
        held = {name: b"".join(source(name)) for name in self.manifest.named_files()}
        listing, manifest = self._weight_files, self.folder / MANIFEST_FILE
        try:
            weights = keep(listing, checked, manifest) if listing else Weights({})
        except OSError as error:
            weights = Weights({name: b"".join(checked(name)) for name in listing})
            size = sum(stored.size for stored in listing.values())
            warn(
                f"Cannot keep a copy of the weights of {self.name}: {error.strerror or error}. "
                f"They take {size / 1e6:,.0f} MB of memory instead. Set TMPDIR to a folder that "
                "is writable and has room for them."
            )
        self._held, self._weights = {**held, **weights.contents}, weights

    def graph(self, name: str) -> StoredGraph:
        self.hold()
        assert self._weights is not None
        return StoredGraph(name, self.checked(name)[1], self._weights)

    def checked(self, name: str) -> tuple[Path, bytes]:
        """A file's path, for messages, and its content, which has the manifest's checksum."""
        content = self.read(name)
        if hashlib.sha256(content).hexdigest() != self.manifest.files[name].sha256:
            raise mismatch(self.folder / name)
        return self.folder / name, content

    def pieces(self, name: str) -> Iterator[bytes]:
        """A file's content as it was when the bundle was opened, without a check of its sum."""
        if (held := self._held.get(name)) is None:
            return self._pieces_in_folder(name)
        return (held[start : start + _PIECE_BYTES] for start in range(0, len(held), _PIECE_BYTES))

    def _pieces_in_folder(self, name: str) -> Iterator[bytes]:
        with self._unchanged(name) as path, path.open("rb") as stream:
            yield from iter(lambda: stream.read(_PIECE_BYTES), b"")

    def read(self, name: str) -> bytes:
        held = self._held.get(name)
        return b"".join(self.pieces(name)) if held is None else held[:]

    def verify(self) -> None:
        """Hash every file in the folder, and the kept copy, which is written anew if it differs."""
        for name, stored in self.manifest.files.items():
            with self._unchanged(name) as path:
                found = describe_file(path)
            if found != stored:
                raise mismatch(path)
        if self._weight_files:
            drop_if_damaged(self._weight_files)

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
        if name not in self._held:
            return False
        is_checked = name in self._weight_files
        held = stored.sha256 if is_checked else hashlib.sha256(self._held[name]).hexdigest()
        return checksum_at(path, stamp) == held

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
        except OSError as error:
            raise unreadable(self.folder / name, error) from error
        finally:
            check()

    def _check_in_folder(self, name: str) -> None:
        with self._unchanged(name) as path:
            found = checksum_at(path, self._stamps[name])
        if found != self.manifest.files[name].sha256:
            raise mismatch(path)

    @property
    def _weight_files(self) -> dict[str, StoredFile]:
        """Only a graph's own bytes name these."""
        named = self.manifest.named_files()
        return {name: stored for name, stored in self.manifest.files.items() if name not in named}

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


def open_snapshot(named: BundlePath = None, *, verify: bool = False) -> Bundle:
    """Open and hold a bundle, starting again if a writer comes in between."""

    def held() -> Bundle:
        bundle = open_bundle(named)
        bundle.hold(verify=verify)
        return bundle

    for _ in range(_ATTEMPTS - 1):
        with suppress(OvertakenError):
            return held()
    return held()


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
