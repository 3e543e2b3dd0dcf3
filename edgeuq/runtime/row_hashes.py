"""Recognising a row again, so that a fit can say which rows it has seen."""

import hashlib
from pathlib import Path

import numpy as np

from edgeuq.arrays import Array
from edgeuq.tables import Inputs


def row_hashes(inputs: Inputs) -> Array:
    """A uint64 for each row, which is the same in whatever file the row appears."""
    digests = (hashlib.blake2b(_row_bytes(row), digest_size=8).digest() for row in inputs)
    return np.frombuffer(b"".join(digests), "<u8")


def _row_bytes(row: str | tuple[str, str] | Path | Array) -> bytes:
    if isinstance(row, Path):
        return row.read_bytes()
    if isinstance(row, str | tuple):
        return ("\0".join(row) if isinstance(row, tuple) else row).encode("utf-8", "surrogatepass")
    return np.asarray(row, "<f4").tobytes()
