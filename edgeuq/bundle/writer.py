"""Creating and updating bundles, so that a reader sees the old one or the new one, whole."""

import dataclasses
import hashlib
import stat
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from edgeuq.atomic import (
    atomic_file,
    atomic_folder,
    copy_access,
    partial_files,
    partial_path,
    refuse_mount_point,
    sole_writer,
)
from edgeuq.bundle.documents import encode_document
from edgeuq.bundle.manifest import FORMAT, Manifest, StoredFile
from edgeuq.bundle.reader import MANIFEST_FILE, Bundle, open_bundle, parse_manifest
from edgeuq.bundle.stored_files import describe_file
from edgeuq.errors import BundleError, EdgeuqError, OptionError
from edgeuq.spelling import option

_HASH_DIGITS = 12

Change = Callable[[Manifest], Manifest]
Check = Callable[[Bundle], None]


def content_name(stem: str, content: bytes, suffix: str) -> str:
    return f"{stem}-{hashlib.sha256(content).hexdigest()[:_HASH_DIGITS]}{suffix}"


def check_replaceable(target: Path, force: bool) -> None:
    refuse_mount_point(target)
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    manifest = target / MANIFEST_FILE
    if not manifest.is_file() or FORMAT.encode() not in manifest.read_bytes():
        raise OptionError(
            f"{target} exists and is not a bundle. Choose another name with {option('-o')}."
        )
    if not force:
        raise OptionError(
            f"{target} exists. Add {option('--force')} to replace it, or name another with "
            f"{option('-o')}."
        )


@contextmanager
def staged_bundle(target: Path, *, force: bool = False) -> Iterator[Path]:
    """Give an empty folder, which becomes `target` if the block ends without an error."""
    target = target.resolve()
    with sole_writer(target):
        check_replaceable(target, force)
        with atomic_folder(target) as staging:
            yield staging
            if (target / MANIFEST_FILE).is_file():
                _take_all_permissions(staging, target)


def seal(folder: Path, manifest: Manifest) -> Bundle:
    """Record every file in a staged folder, and write its manifest."""
    paths = sorted(p for p in folder.iterdir() if p.is_file() and p.name != MANIFEST_FILE)
    files = {path.name: describe_file(path) for path in paths}
    _write_manifest(folder, dataclasses.replace(manifest, files=files))
    return open_bundle(folder)


def update_bundle(
    bundle: Bundle,
    files: Mapping[str, bytes],
    change: Change,
    *,
    output: Path | None = None,
    force: bool = False,
    check: Check | None = None,
) -> Bundle:
    """Add files named by their content, then swap the manifest; or do so in a copy at `output`.

    `change` is given the manifest as it stands under the lock, so two writers both take effect.
    If the result would have a policy, `check` sees it first, and may refuse it.
    """

    def look_ahead(current: Bundle) -> None:
        if check and change(current.manifest).policy:
            check(draft(current, files, change))

    if output is not None and output.resolve() != bundle.folder.resolve():
        look_ahead(bundle)
        with staged_bundle(output, force=force) as staging:
            for name in bundle.manifest.files:
                with (staging / name).open("wb") as stream:
                    stream.writelines(bundle.pieces(name))
            _apply(staging, bundle.manifest, files, change)
            if (bundle.folder / MANIFEST_FILE).is_file():
                _take_all_permissions(staging, bundle.folder)
        return open_bundle(output)
    folder = bundle.folder.resolve()  # once, since a link to it may be pointed elsewhere
    with sole_writer(folder):
        current = open_bundle(folder)
        if _exported(current) != _exported(bundle):
            raise BundleError(f"{bundle.folder} was replaced meanwhile. Run the command again.")
        look_ahead(current)
        _remove_unlisted(folder)  # first, since the disk may need the room
        _apply(folder, current.manifest, files, change)
        return open_bundle(bundle.folder)


def draft(bundle: Bundle, files: Mapping[str, bytes], change: Change) -> Bundle:
    """The bundle as `update_bundle` would leave it, but in memory alone."""
    old, new = bundle.manifest, change(bundle.manifest)
    stored = old.files | {
        name: StoredFile(size=len(content), sha256=hashlib.sha256(content).hexdigest())
        for name, content in files.items()
    }
    content = encode_document(_with_files(old, new, stored))
    return Bundle.from_pieces(
        bundle.folder, content, lambda name: [files[name]] if name in files else bundle.pieces(name)
    )


def _with_files(old: Manifest, new: Manifest, stored: Mapping[str, StoredFile]) -> Manifest:
    dropped = old.named_files() - new.named_files()
    return dataclasses.replace(new, files={n: stored[n] for n in stored if n not in dropped})


def _exported(bundle: Bundle) -> tuple[object, ...]:
    """All that a fit depends on, and that only another export changes."""
    manifest = bundle.manifest
    return bundle.weights_id, manifest.labels, manifest.preprocess, manifest.heads["softmax"]


def _apply(folder: Path, old: Manifest, files: Mapping[str, bytes], change: Change) -> None:
    stored = dict(old.files)
    try:
        for name, content in files.items():
            if name not in stored or describe_file(folder / name) != stored[name]:  # or damaged
                _write_file(folder / name, content)
                stored[name] = describe_file(folder / name)
        _write_manifest(folder, _with_files(old, change(old), stored))
    finally:
        _remove_unlisted(folder, stored)


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    try:
        content = encode_document(manifest, indent=1)
        parse_manifest(content)
    except ValueError as error:
        raise BundleError(f"The bundle was not written, because {error}.") from error
    _write_file(folder / MANIFEST_FILE, content)


def _write_file(path: Path, content: bytes) -> None:
    """It takes the permissions of the file that it replaces, or else of the manifest."""
    earlier = path if path.exists() else path.with_name(MANIFEST_FILE)
    # A link is replaced and never written through: what it leads to is a cache's, or shared.
    written = partial_path(path) if path.is_symlink() else path
    with atomic_file(written) as stream:
        copy_access(earlier, Path(stream.name))
        stream.write(content)
    if written != path:
        written.replace(path)


def _take_all_permissions(staging: Path, folder: Path) -> None:
    """Their owner may write them, as a staged bundle has yet to be flushed and moved."""
    for path in (*staging.iterdir(), staging):
        same = folder / path.relative_to(staging)
        copy_access(same if same.exists() else folder / MANIFEST_FILE, path)
        with suppress(OSError):  # FAT has no modes
            path.chmod(path.stat().st_mode | stat.S_IWUSR)


def _remove_unlisted(folder: Path, once_listed: Container[str] = ()) -> None:
    """Files that the manifest on the disk has dropped, or never came to list. A user's stay."""
    with suppress(OSError, EdgeuqError):  # the next writer tries again
        listed = open_bundle(folder).manifest.files
        for path in partial_files(folder):
            path.unlink()
        for path in [path for path in folder.iterdir() if path.name not in listed]:
            if path.name in once_listed or _is_named_by_content(path):
                path.unlink()


def _is_named_by_content(path: Path) -> bool:
    digits = path.stem.rpartition("-")[2]
    is_candidate = len(digits) == _HASH_DIGITS and path.is_file()
    return is_candidate and describe_file(path).sha256.startswith(digits)
