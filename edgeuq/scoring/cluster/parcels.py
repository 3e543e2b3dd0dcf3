"""What travels to workers, which share no disk with the driver: the bundle, and rows."""

import dataclasses
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from edgeuq.bundle import Bundle
from edgeuq.errors import BadRowError, EdgeuqError, first_line, holding_warnings
from edgeuq.runtime.plan import ScorePlan, rows_at_once
from edgeuq.runtime.stream import Scored, score_part
from edgeuq.scoring.job import Job
from edgeuq.spelling import spelling_flags
from edgeuq.tables import Rows

_PIECE_BYTES = 2**25  # of the rows' files, in one object


@dataclass(frozen=True)
class JobParcel:
    job: Job
    folder: Path  # on the driver, for messages
    manifest_content: bytes
    files: dict[str, list[Any]]  # each one's pieces, in Ray's object store

    @classmethod
    def pack(cls, job: Job, bundle: Bundle) -> "JobParcel":
        files = {name: list(map(ray.put, bundle.pieces(name))) for name in bundle.manifest.files}
        return cls(job, bundle.folder, bundle.manifest_content, files)

    def open(self) -> ScorePlan:
        def source(name: str) -> Iterator[bytes]:
            return map(ray.get, self.files[name])

        # The driver has given the warnings.
        with holding_warnings(), spelling_flags(self.job.as_flags):
            return self.job.open(Bundle.from_pieces(self.folder, self.manifest_content, source))


@dataclass(frozen=True)
class RowParcel:
    chunk: Rows
    files: list[bytes]  # the contents of the files that the chunk names

    def score(self, plan: ScorePlan, skip_bad_rows: bool) -> Scored:
        if not self.files:
            return score_part(plan, self.chunk, skip_bad_rows)
        with tempfile.TemporaryDirectory(prefix="edgeuq-") as scratch:
            copies = [Path(scratch, f"{at}.row") for at in range(len(self.files))]
            for copy, content in zip(copies, self.files, strict=True):
                copy.write_bytes(content)
            originals: dict[Any, Any] = dict(zip(copies, self.chunk.inputs, strict=True))

            def renamed(message: str) -> str:
                for copy, original in originals.items():
                    message = message.replace(str(copy), str(original))
                return message

            try:
                scored = score_part(
                    plan, dataclasses.replace(self.chunk, inputs=copies), skip_bad_rows
                )
            except EdgeuqError as error:
                error.args = (renamed(str(error)),)
                raise
        chunk = dataclasses.replace(
            scored.chunk,
            inputs=[originals[copy] for copy in scored.chunk.inputs],
            errors={row: renamed(why) for row, why in scored.chunk.errors.items()},
        )
        return dataclasses.replace(scored, chunk=chunk)


def pack_rows(plan: ScorePlan, chunk: Rows, skip_bad_rows: bool) -> Iterator[RowParcel]:
    size = min(rows_at_once(plan), plan.engine.modality.rows_per_parcel)
    names_files = any(isinstance(row, Path) for row in chunk.inputs)
    if names_files:
        size = min(size, max(1, _PIECE_BYTES // _largest_file(chunk.inputs)))
    for part in chunk.pieces(size):
        yield _with_files(part, skip_bad_rows) if names_files else RowParcel(part, [])


def _with_files(chunk: Rows, skip_bad_rows: bool) -> RowParcel:
    files: list[bytes] = []
    paths: list[Any] = list(chunk.inputs)
    for path in paths:
        try:
            files.append(path.read_bytes() if isinstance(path, Path) else path.content)
        except OSError as error:
            bad = BadRowError(len(files), f"Cannot read {path}: {first_line(error)}. Replace it.")
            if not skip_bad_rows:
                raise chunk.named(bad) from error
            chunk = chunk.without(bad)
    return RowParcel(chunk, files)


def _largest_file(paths: Any) -> int:
    largest = 1
    for path in (each for each in paths if isinstance(each, Path)):
        with suppress(OSError):  # reading it will say so
            largest = max(largest, path.stat().st_size)
    return largest
