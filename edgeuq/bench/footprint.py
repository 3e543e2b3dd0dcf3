"""Load time and peak memory, each method's from a new process.

A process's peak never falls, so in the bench's own it would be that of the largest bundle so
far, plus the bench's tables.
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeuq.bench.latency import answer
from edgeuq.bench.machine import proc_field
from edgeuq.bench.results import Footprint
from edgeuq.bundle import Bundle, open_bundle, update_bundle
from edgeuq.bundle.reader import MANIFEST_FILE
from edgeuq.errors import warn
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.runtime.plan import make_plan
from edgeuq.tables import Rows
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.samplers import Sampling


@dataclass(frozen=True)
class Workload:
    bundle: Path
    loading: LoadOptions
    sampling: Sampling
    rows: Rows


@contextmanager
def folder_of(bundle: Bundle) -> Iterator[Path]:
    """One from which another process can open this same version."""
    if not bundle.is_stale():
        yield bundle.folder
        return
    with tempfile.TemporaryDirectory(prefix="edgeuq-") as scratch:
        copy = update_bundle(bundle, {}, lambda same: same, output=Path(scratch, bundle.name))
        (copy.folder / MANIFEST_FILE).write_bytes(bundle.manifest_content)
        yield copy.folder


def measure_footprint(job: Workload) -> Footprint | None:
    """None, with a warning, if the process fails: the other figures are still worth having."""
    # No module may come from the current folder. Python 3.10 has no -P to say so.
    program = f"import sys; sys.path[:] = filter(None, sys.path); from {__name__} import serve"
    done = subprocess.run(
        [sys.executable, "-c", f"{program}; serve()"],
        input=pickle.dumps(job),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().splitlines()
        cause = said[-1].rstrip(".") if said else f"it ended with status {done.returncode}"
        lack = f"Leaving out the load time and memory of {job.bundle.name}"
        warn(f"{lack}: the process that measures them failed ({cause}).")
        return None
    load_ms, peak = json.loads(done.stdout.splitlines()[-1])
    return Footprint(load_ms=load_ms, peak_memory_bytes=peak)


def serve() -> None:
    """The new process's side. Its job comes from its parent, and from nowhere else."""
    job: Workload = pickle.load(sys.stdin.buffer)
    start = time.perf_counter()
    engine = open_engine(open_bundle(job.bundle), job.loading)
    plan = make_plan(engine, ScoreOptions(job.sampling))
    answer(plan, job.rows.take(np.arange(1)))
    load_ms = 1000 * (time.perf_counter() - start)
    answer(plan, job.rows)
    print(json.dumps([load_ms, _peak_memory()]))


def _peak_memory() -> int | None:
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss starts from the parent's peak; this one starts from nothing.
    peak = proc_field("self/status", "VmHWM")
    return int(peak.split()[0]) * 1024 if peak else None
