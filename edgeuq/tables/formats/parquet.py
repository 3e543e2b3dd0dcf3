"""Parquet files, a batch at a time."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from edgeuq.errors import EdgeuqError, RowError, first_line, needs_extra
from edgeuq.spelling import option
from edgeuq.tables.table import BLOCK_BYTES, BLOCK_ROWS, Block, Table

_FEW_ROWS = 16


def read_parquet(stream: BinaryIO) -> Table:
    with needs_extra("parquet", "Reading Parquet"):
        import pyarrow
        import pyarrow.parquet

    failures = (pyarrow.ArrowException, OSError, ValueError, OverflowError)
    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=BLOCK_BYTES, pre_buffer=False)
        names, total = file.schema_arrow.names, file.metadata.num_rows
        groups = [file.metadata.row_group(at) for at in range(file.num_row_groups)]
        if total != sum(group.num_rows for group in groups):
            raise ValueError("its counts of rows disagree")
    except failures as error:
        raise _damaged(error) from error
    used: set[int] = set()

    def blocks() -> Iterator[Block]:
        places = sorted(used) if len({*names}) == len(names) else range(len(names))
        wanted = [names[at] for at in places] if len(places) < len(names) else None
        done = 0
        try:
            for part in _parts(file, wanted):
                done += part.num_rows
                columns: list[Any] = [[None] * part.num_rows] * len(names)
                for at in places:
                    columns[at] = _cells(part.column(at if wanted is None else names[at]))
                yield Block(columns, {}, done / max(total, done, 1))
            if done != total:
                raise ValueError(f"it gives {done:,} of its {total:,} rows")
        except failures as error:
            raise _damaged(error) from error

    return Table(names, len(names), blocks(), used=used)


def _parts(file: Any, wanted: list[str] | None) -> Iterator[Any]:
    """Sized as they are read, since a text that repeats takes next to no room in the file."""
    import pyarrow

    fields = [each for each in file.schema_arrow if wanted is None or each.name in wanted]
    is_fixed = all(pyarrow.types.is_primitive(each.type) for each in fields)
    at_once = min(BLOCK_ROWS, BLOCK_BYTES // (8 * len(fields) + 1) + 1) if is_fixed else _FEW_ROWS
    batches, rows, size = [], 0, 0
    for batch in file.iter_batches(at_once, columns=wanted, use_threads=False):
        batches.append(batch)
        rows += batch.num_rows
        size += sum(_decoded(column).nbytes for column in batch.columns)
        if rows + at_once > BLOCK_ROWS or size >= BLOCK_BYTES:
            yield pyarrow.Table.from_batches(batches)
            batches, rows, size = [], 0, 0
    if batches:
        yield pyarrow.Table.from_batches(batches)


def _decoded(column: Any) -> Any:
    return column.dictionary_decode() if hasattr(column, "dictionary_decode") else column


def _cells(column: Any) -> list[Any]:
    # Python's own times cannot hold nanoseconds.
    is_fine = getattr(column.type, "unit", None) == "ns"
    return list((column.cast("string") if is_fine else column).to_pylist())


def _damaged(error: Exception) -> EdgeuqError:
    return RowError(
        f"The data cannot be read as Parquet: {first_line(error)}. Copy it again, or name its "
        f"format with {option('--input-format')}."
    )
