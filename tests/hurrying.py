"""A quicker bench: fewer resamples and timings, and no new processes."""

from edgeuq.bench import device_run, intervals, latency
from edgeuq.bench.results import Footprint


def hurry(patch):
    patch.setattr(intervals, "_MOST_RESAMPLES", 200)
    patch.setattr(latency, "_MOST_ROUNDS", 20)
    patch.setattr("edgeuq.bench.pipeline.devices", list)  # so the CPU's alone is tried
    footprint = Footprint(load_ms=1.0, peak_memory_bytes=None)
    patch.setattr(device_run, "measure_footprint", lambda job: footprint)


def hurry_exits(patch):
    """Less training, which a tiny model does not need. This imports torch."""
    patch.setattr("edgeuq.fit.exits.training._EPOCHS", 1)
    patch.setattr("edgeuq.fit.exits.training._FEWEST_STEPS", 120)
    patch.setattr("edgeuq.fit.exits.study._ALTERED_PER_OWN", 0.3)
    patch.setattr("edgeuq.fit.exits.timing._ROUNDS", 1)
