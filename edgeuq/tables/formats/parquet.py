"""Parquet files, a batch at a time."""

from collections.abc import Iterator
from typing import BinaryIO

from edgeuq.errors import EdgeuqError, RowError, first_line, needs_extra
from edgeuq.spelling import option
from edgeuq.tables.table import BLOCK_BYTES, BLOCK_ROWS, Block, Table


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
    size = sum(group.total_byte_size for group in groups)
    batch_rows = max(1, min(BLOCK_ROWS, BLOCK_BYTES * total // max(size, 1)))

    def blocks() -> Iterator[Block]:
        done = 0
        try:
            for batch in file.iter_batches(batch_rows, use_threads=False):
                done += batch.num_rows
                columns = [column.to_pylist() for column in batch.columns]
                yield Block(columns, {}, done / max(total, done, 1))
            if done != total:
                raise ValueError(f"it gives {done:,} of its {total:,} rows")
        except failures as error:
            raise _damaged(error) from error

    return Table(names, len(names), blocks())


def _damaged(error: Exception) -> EdgeuqError:
    return RowError(
        f"The data cannot be read as Parquet: {first_line(error)}. Copy it again, or name its "
        f"format with {option('--input-format')}."
    )
