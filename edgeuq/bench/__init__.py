"""Quality and latency of every method, advice on which to use, and a page that reports them."""

from edgeuq.bench.page import report
from edgeuq.bench.pipeline import bench
from edgeuq.bench.quality import compare, evaluate
from edgeuq.bench.results import Estimate, Quality, Results, read_results

__all__ = [
    "Estimate",
    "Quality",
    "Results",
    "bench",
    "compare",
    "evaluate",
    "read_results",
    "report",
]
