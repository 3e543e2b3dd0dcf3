"""Fitted parts as .npz files: a dataclass of arrays, beside the hashes of the rows that it saw."""

import dataclasses
import functools
import hashlib
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from edgeuq.arrays import DAMAGED_FILE, Array
from edgeuq.bundle import migrate
from edgeuq.bundle.documents import decode
from edgeuq.bundle.manifest import Manifest, Part
from edgeuq.bundle.reader import Bundle, BundlePath
from edgeuq.bundle.writer import Change, Check, check_replaceable, content_name, update_bundle
from edgeuq.errors import BundleError, EdgeuqError, first_line

T = TypeVar("T")

ROW_HASHES = "row_hashes"


def pack_part(kind: str, fitted_to: dict[str, Any], fit: Any, hashes: Array) -> tuple[Part, bytes]:
    arrays = {ROW_HASHES: np.unique(hashes), **dict(_flatten(fit))}
    stream = io.BytesIO()
    np.savez(stream, **arrays)
    content = stream.getvalue()
    return Part(kind=kind, file=content_name(kind, content, ".npz"), fitted_to=fitted_to), content


def check_output(bundle: Bundle, output: BundlePath, force: bool) -> Path | None:
    """Refuse an output that is in the way, before the work and not after it."""
    if output is None or Path(output).resolve() == bundle.folder.resolve():
        return None
    check_replaceable(Path(output), force)
    return Path(output)


def store_parts(
    bundle: Bundle,
    packed: Sequence[tuple[Part, bytes]],
    output: Path | None,
    force: bool,
    check: Check,
    *,
    columns: tuple[str, ...] = (),
    files: Mapping[str, bytes] | None = None,
    first: Change = lambda manifest: manifest,
) -> Bundle:
    """Add parts in one swap. Each replaces any of its kind that was fitted to the same thing.

    `columns` are those of the rows. `first` makes any other change, which may need `files`.
    """
    new = tuple(part for part, _ in packed)
    replaced = [(part.kind, part.fitted_to) for part in new]

    def change(manifest: Manifest) -> Manifest:
        manifest = first(manifest).with_columns(columns)
        kept = [part for part in manifest.parts if (part.kind, part.fitted_to) not in replaced]
        return dataclasses.replace(manifest, parts=(*kept, *new))

    contents = {part.file: content for part, content in packed} | dict(files or {})
    return update_bundle(bundle, contents, change, output=output, force=force, check=check)


def read_part(bundle: Bundle, part: Part, fit_class: type[T]) -> T:
    """The class checks its arrays, and raises ValueError where they do not fit together."""
    arrays = read_arrays(bundle, part)
    arrays.pop(ROW_HASHES, None)
    try:
        return decode(fit_class, migrate.lift(part.kind, part.format_version, _nested(arrays)))
    except (ValueError, TypeError, AttributeError) as error:
        raise damaged(bundle, part, first_line(error)) from error


def read_arrays(bundle: Bundle, part: Part) -> dict[str, Array]:
    try:
        content = bundle.read(part.file)
        if hashlib.sha256(content).hexdigest() != bundle.manifest.files[part.file].sha256:
            raise ValueError("it does not match its checksum")
        with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as stored:
            arrays = {name: np.asarray(stored[name]) for name in stored.files}
        if not all(np.isfinite(a).all() for a in arrays.values() if a.dtype.kind == "f"):
            raise ValueError("it holds a number that is not finite")
    except DAMAGED_FILE as error:
        raise damaged(bundle, part, first_line(error)) from error
    return arrays


def damaged(bundle: Bundle, part: Part, reason: str) -> EdgeuqError:
    return BundleError(
        f"Cannot use {bundle.folder / part.file}: {reason}. "
        f"Copy the bundle again, or fit its {part.kind} again."
    )


def _flatten(value: Any, *path: str) -> Iterator[tuple[str, Any]]:
    """What dataclasses and dicts hold is named by its path, such as `views/last/mean`."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flatten(item, *path, name)
    elif value is not None:
        yield "/".join(path), value


def _nested(arrays: dict[str, Array]) -> dict[str, Any]:
    fit: dict[str, Any] = {}
    for path, array in arrays.items():
        if array.ndim and array.dtype.kind not in "biuf":
            raise ValueError("it holds an array that is not of numbers")
        *owners, name = path.split("/")
        owner = functools.reduce(lambda outer, key: outer.setdefault(key, {}), owners, fit)
        owner[name] = array if array.ndim else array.item()
    return fit
