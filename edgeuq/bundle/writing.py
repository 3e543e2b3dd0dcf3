"""Creating and updating bundles, so that a reader sees the old one or the new one, whole."""

import dataclasses
import glob
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from edgeuq.atomic import atomic_file, exchange_folders, partial_path, write_failure
from edgeuq.bundle.consistency import faults, named_files
from edgeuq.bundle.manifest import FORMAT, Manifest, StoredFile
from edgeuq.bundle.reading import MANIFEST_FILE, Bundle, describe_file, open_bundle
from edgeuq.errors import EdgeuqError


@contextmanager
def staged_bundle(target: Path, *, force: bool = False) -> Iterator[Path]:
    """Give an empty folder, which becomes `target` if the block ends without an error."""
    target = target.resolve()
    try:
        with _lock(target):
            check_replaceable(target, force)
            # Whoever made these held the lock, so was killed.
            for abandoned in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
                shutil.rmtree(abandoned, ignore_errors=True)
            staging = partial_path(target)
            try:
                staging.mkdir()
                yield staging
                for path in staging.iterdir():
                    with path.open("rb+") as stream:
                        os.fsync(stream.fileno())
                if target.exists():
                    exchange_folders(staging, target)
                else:
                    staging.rename(target)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise write_failure(target, error) from error


def seal(folder: Path, manifest: Manifest) -> Bundle:
    """Record every file in a staged folder, and write its manifest."""
    paths = sorted(p for p in folder.iterdir() if p.is_file() and p.name != MANIFEST_FILE)
    files = {path.name: describe_file(path) for path in paths}
    _write_manifest(folder, dataclasses.replace(manifest, files=files))
    return open_bundle(folder)


def content_name(stem: str, content: bytes, suffix: str) -> str:
    return f"{stem}-{hashlib.sha256(content).hexdigest()[:12]}{suffix}"


def update_bundle(
    bundle: Bundle,
    files: Mapping[str, bytes],
    change: Callable[[Manifest], Manifest],
    *,
    output: Path | None = None,
    force: bool = False,
) -> Bundle:
    """Add files named by their content, then swap the manifest; or do so in a copy at `output`.

    `change` is given the manifest as it stands under the lock, so two writers both take effect.
    """
    if output is not None and output.resolve() != bundle.folder.resolve():
        with staged_bundle(output, force=force) as staging:
            for name in bundle.manifest.files:
                shutil.copyfile(bundle.path(name), staging / name)
            _apply(staging, bundle.manifest, files, change)
        return open_bundle(output)
    try:
        with _lock(bundle.folder.resolve()):
            current = open_bundle(bundle.folder)
            if current.weights_id != bundle.weights_id:
                raise EdgeuqError(f"{bundle.folder} was replaced meanwhile. Run the command again.")
            _apply(current.folder, current.manifest, files, change)
            return open_bundle(bundle.folder)
    except OSError as error:
        raise write_failure(bundle.folder, error) from error


def _apply(
    folder: Path, old: Manifest, files: Mapping[str, bytes], change: Callable[[Manifest], Manifest]
) -> None:
    stored = dict(old.files)
    for name, content in files.items():
        if name not in stored or describe_file(folder / name) != stored[name]:  # new, or damaged
            with atomic_file(folder / name) as stream:
                stream.write(content)
            stored[name] = StoredFile(size=len(content), sha256=hashlib.sha256(content).hexdigest())
    new = change(old)
    dropped = named_files(old) - named_files(new)
    kept = {name: stored[name] for name in stored if name.removesuffix(".data") not in dropped}
    _write_manifest(folder, dataclasses.replace(new, files=kept))
    for name in stored.keys() - kept.keys():
        (folder / name).unlink(missing_ok=True)


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    for fault in faults(manifest):
        raise EdgeuqError(f"The bundle was not written, because {fault}.")
    with atomic_file(folder / MANIFEST_FILE) as stream:
        stream.write(json.dumps(dataclasses.asdict(manifest), indent=1, allow_nan=False).encode())


def check_replaceable(target: Path, force: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    manifest = target / MANIFEST_FILE
    if not manifest.is_file() or FORMAT.encode() not in manifest.read_bytes():
        raise EdgeuqError(f"{target} exists and is not a bundle. Choose another name with -o.")
    if not force:
        raise EdgeuqError(f"{target} exists. Add --force to replace it, or name another with -o.")


@contextmanager
def _lock(target: Path) -> Iterator[None]:
    """Beside the bundle, not in it, so that it outlasts a swap of the whole folder."""
    from filelock import FileLock  # slow to import, and scoring never writes

    path = target.with_name(f".{target.name}.lock")
    target.parent.stat()  # the lock would make a mistyped folder
    with FileLock(path):
        try:
            yield
        finally:
            with suppress(OSError):  # a waiter notices the unlinked file, and locks a new one
                path.unlink()
