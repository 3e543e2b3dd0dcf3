"""Scoring a whole source into a file, in this process or on a Ray cluster."""

from edgeuq.scoring.pipeline import RowCounts, score

__all__ = ["RowCounts", "score"]
