"""How many cores this process was given."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def thread_limit(root: Path = Path("/")) -> int | None:
    """None where it has the whole machine. ONNX Runtime would take all of that in any case."""
    if sys.platform != "linux":
        return None
    allowed = min([len(os.sched_getaffinity(0)), *_quotas(root)])
    return allowed if allowed < (os.cpu_count() or sys.maxsize) else None


def usable_cores() -> int:
    return thread_limit() or os.cpu_count() or 1


def _quotas(root: Path) -> Iterator[int]:
    """Of its control groups and those above them. Rounded down, since an overrun is paused."""
    lines: list[str] = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / group
            with suppress(OSError, ValueError):  # no such file, or a quota of "max"
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    yield max(quota // period, 1)
