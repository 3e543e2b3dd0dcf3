"""Reading rows of data, and writing results."""

from edgeuq.tables.input_formats import INPUT_FORMATS
from edgeuq.tables.labels import match_labels, parse_targets
from edgeuq.tables.reading import read_all, read_chunks
from edgeuq.tables.rows import Chunk, Inputs, ReadOptions, RowSpec
from edgeuq.tables.writing import OUTPUT_FORMATS, ResultWriter, open_results

__all__ = [
    "INPUT_FORMATS",
    "OUTPUT_FORMATS",
    "Chunk",
    "Inputs",
    "ReadOptions",
    "ResultWriter",
    "RowSpec",
    "match_labels",
    "open_results",
    "parse_targets",
    "read_all",
    "read_chunks",
]
