"""Quality and latency of every method, a recommendation, and a page that reports them."""

from edgeuq.bench.presentation.page import report
from edgeuq.bench.quality.evaluation import compare, evaluate
from edgeuq.bench.results import Estimate, Quality, Results, read_results
from edgeuq.bench.running import bench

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
