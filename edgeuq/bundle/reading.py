"""Finding a bundle, and opening it without trusting it."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from edgeuq.bundle.consistency import faults
from edgeuq.bundle.decoding import decode
from edgeuq.bundle.manifest import FORMAT, FORMAT_VERSION, Manifest, StoredFile
from edgeuq.errors import EdgeuqError, first_line
from edgeuq.limits import MAX_MANIFEST_BYTES

MANIFEST_FILE = "manifest.json"
SUFFIX = ".edgeuq"
BundlePath = str | os.PathLike[str] | None

_RESTORE = "Copy the bundle again, or export it again."


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    _stamps: dict[str, tuple[int, int]]

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def weights_id(self) -> str:
        """Identifies the exported model and its preprocessing, whatever has been fitted since."""
        manifest = self.manifest
        graphs = [stage for encoder in manifest.encoders for stage in encoder.stages]
        names = [graph.file for graph in (*graphs, *manifest.heads["softmax"].graphs)]
        names += [f"{name}.data" for name in names] + ["tokenizer.json"]
        sums = [manifest.files[name].sha256 for name in names if name in manifest.files]
        return hashlib.sha256(repr(sums).encode()).hexdigest()[:16]

    def path(self, name: str) -> Path:
        """A file of the bundle, as it was when the bundle was opened."""
        if _stamp(self.folder, name, self.manifest.files[name]) != self._stamps[name]:
            raise EdgeuqError(f"{self.folder} was replaced while in use. Load it again.")
        return self.folder / name

    def verify(self) -> None:
        for name, stored in self.manifest.files.items():
            if describe_file(self.path(name)) != stored:
                raise EdgeuqError(
                    f"{self.folder / name} does not match its checksum: it has changed since it "
                    f"was written. {_RESTORE}"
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
        raise EdgeuqError(
            f"There is no *{SUFFIX} bundle in this folder. Name one with -b BUNDLE, "
            "or make one with: edgeuq export SOURCE"
        )
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise EdgeuqError(f"This folder has several bundles ({names}). Choose one with -b BUNDLE.")
    return found[0]


def open_bundle(named: BundlePath = None) -> Bundle:
    """Read the manifest and check each file's size. `Bundle.verify` checks their contents."""
    folder = find_bundle(named).absolute()
    if not folder.exists():
        raise EdgeuqError(
            f"The bundle {folder} does not exist. Check the path, or make it with: "
            "edgeuq export SOURCE -o BUNDLE"
        )
    if not (folder / MANIFEST_FILE).is_file():
        raise EdgeuqError(
            f"{folder} is not a bundle: it has no {MANIFEST_FILE}. "
            "Name a folder that `edgeuq export` wrote."
        )
    manifest = _read_manifest(folder / MANIFEST_FILE)
    stamps = {name: _stamp(folder, name, stored) for name, stored in manifest.files.items()}
    return Bundle(folder, manifest, stamps)


def _read_manifest(path: Path) -> Manifest:
    try:
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise ValueError(f"it is larger than {MAX_MANIFEST_BYTES:,} bytes")
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise ValueError("it is not an edgeuq manifest")
        version = stored.get("format_version")
        if type(version) is not int or version < 1:
            raise ValueError("it has no format version")
        if version > FORMAT_VERSION:
            raise EdgeuqError(
                f"{path.parent} has bundle format {version}, and this edgeuq reads up to "
                f"{FORMAT_VERSION}. Upgrade edgeuq, or export the model again with this version."
            )
        manifest = decode(Manifest, stored)
        for fault in faults(manifest):
            raise ValueError(fault)
    except (OSError, ValueError, RecursionError) as error:
        raise EdgeuqError(f"Cannot read {path}: {first_line(error)}. {_RESTORE}") from error
    return manifest


def _stamp(folder: Path, name: str, stored: StoredFile) -> tuple[int, int]:
    path = folder / name
    if path.is_symlink():
        raise EdgeuqError(
            f"{path} is a link, and a bundle may not reach outside its folder. "
            "Copy the bundle with its links followed (cp -rL)."
        )
    if not path.is_file():
        raise EdgeuqError(f"{path} is missing. {_RESTORE}")
    status = path.stat()
    if status.st_size != stored.size:
        raise EdgeuqError(
            f"{path} has {status.st_size:,} bytes, not {stored.size:,}: it is truncated or "
            f"changed. {_RESTORE}"
        )
    return status.st_ino, status.st_mtime_ns
