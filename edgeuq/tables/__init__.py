"""Files as tables of cells, whatever their rows mean, and results as files."""

from edgeuq.tables.rows import Inputs, ReadOptions, Rows

__all__ = ["Inputs", "ReadOptions", "Rows"]
