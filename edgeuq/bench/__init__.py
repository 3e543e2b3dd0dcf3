"""Quality and latency of every method, a recommendation, and a page that reports them."""

from edgeuq.bench.page import report
from edgeuq.bench.results import Results
from edgeuq.bench.running import bench
from edgeuq.bench.storage import read_results

__all__ = ["Results", "bench", "read_results", "report"]
