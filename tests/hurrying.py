"""A quicker bench: fewer resamples and timings, and no new processes."""

from edgeuq.bench import intervals, latency, trial
from edgeuq.bench.results import Footprint


def hurry(patch):
    patch.setattr(intervals, "_MOST_RESAMPLES", 200)
    patch.setattr(latency, "_MOST_ROUNDS", 20)
    footprint = Footprint(load_ms=1.0, peak_memory_bytes=None)
    patch.setattr(trial, "measure_footprint", lambda job: footprint)
