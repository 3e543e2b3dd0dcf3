"""What a bench measured, and its file. docs/dev/results-format.md describes these classes.

Metrics, measures and curves are keyed by name, so a new method or task needs no new field.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgeuq.atomic import atomic_file
from edgeuq.bundle.documents import NewerFormatError, decode_document, encode_document
from edgeuq.errors import EdgeuqError, first_line
from edgeuq.tasks import TASKS
from edgeuq.version import FORMAT_VERSION

_MAX_BYTES = 256_000_000
_INTERVAL_CURVES = ("claimed_low", "claimed_high", "error_low", "error_high")
FORMAT = "edgeuq-results"


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Point:
    """One point of a curve, and how many rows lie behind it."""

    x: float
    y: float
    rows: int


@dataclass(frozen=True, kw_only=True)
class MeasureQuality:
    metrics: dict[str, Estimate] = field(default_factory=dict)
    curves: dict[str, tuple[Point, ...]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class LabelQuality:
    """The rows that have one label."""

    rows: int
    accuracy: float
    confidence: float


@dataclass(frozen=True, kw_only=True)
class Quality:
    """How good one method's results are. The keys are those of the results file."""

    metrics: dict[str, Estimate] = field(default_factory=dict)
    curves: dict[str, tuple[Point, ...]] = field(default_factory=dict)
    measures: dict[str, MeasureQuality] = field(default_factory=dict)  # the default comes first
    labels: dict[str, LabelQuality] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Latency:
    timings: int  # of one row each
    p50_ms: float
    p95_ms: float
    p99_ms: float
    mean_ms: float
    relative_cost: Estimate  # against softmax in the same run
    preprocess_ms: float
    encoder_ms: float
    head_ms: float
    batch_rows: int
    rows_per_second: float


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What a new process takes that does nothing but score with one method."""

    load_ms: float
    peak_memory_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class MethodResult:
    name: str  # as tables show it, such as "mc K=20"
    method: str
    options: tuple[str, ...]  # the flags of `edgeuq score` that choose it
    latency: Latency
    footprint: Footprint | None
    raw: Quality | None = None
    calibrated: Quality | None = None
    policy_measure: str | None = None  # where this and the limits are the bundle's policy


@dataclass(frozen=True, kw_only=True)
class ExitCount:
    exit: int  # as the result field: 0 is the student, and the last is the full model
    rows: int


@dataclass(frozen=True, kw_only=True)
class Run:
    """One bundle on one device."""

    bundle: str
    weights_id: str
    precision: str
    task: str
    device: str
    provider: str
    has_policy: bool = False
    truncated: int = 0
    ood_truncated: int = 0
    rows_seen_in_fitting: int = 0
    heavy_nodes_on_cpu: dict[str, int] = field(default_factory=dict)  # by operator
    methods: tuple[MethodResult, ...]
    exits: tuple[ExitCount, ...] = ()  # with early exit; the same for every method


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One way to score, and what it costs beside time."""

    bundle: str
    name: str
    method: str
    calibrated: bool
    measure: str | None
    options: tuple[str, ...]
    figure: Estimate
    mean_ms: float


@dataclass(frozen=True, kw_only=True)
class Recommendation:
    purpose: str
    device: str
    metric: str
    compared: int
    chosen: Choice
    best: Choice
    softmax_is_enough: bool


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One figure of two bundles on the same rows. The lower is the better."""

    name: str
    old: float
    new: float
    change: Estimate
    is_share: bool = True


@dataclass(frozen=True, kw_only=True)
class Replacement:
    """The second bundle against the first, each as it scores."""

    old: str
    new: str
    differences: tuple[Difference, ...]
    better: int  # rows
    worse: int
    worse_rows: tuple[int, ...]  # the numbers of the worst of them
    # The old breaks its limit on errors, and the new keeps as low a one.
    mends_promise: bool = False


@dataclass(frozen=True, kw_only=True)
class Data:
    name: str
    id: str  # a digest of the rows and their labels
    rows: int
    labelled: bool


@dataclass(frozen=True, kw_only=True)
class Machine:
    processor: str
    cores: int
    memory_bytes: int | None
    gpus: tuple[str, ...] = ()
    system: str
    versions: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Settings:
    threads: int | None = None
    max_batch_tokens: int | None = None
    coverage: float
    max_error: float | None
    max_miss: dict[str, float] | None = None
    max_novelty: float | None = None
    max_width: float | dict[str, float] | None = None

    @property
    def other_limits(self) -> dict[str, Any]:
        """Those that are set, but for `max_error`."""
        names = ("max_miss", "max_novelty", "max_width")
        return {name: limit for name in names if (limit := getattr(self, name)) is not None}


@dataclass(frozen=True, kw_only=True)
class Results:
    """The outcome of one `edgeuq bench`."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    created: str
    machine: Machine
    settings: Settings
    data: Data | None = None  # None where the inputs were generated
    ood: Data | None = None
    runs: tuple[Run, ...]
    recommendations: tuple[Recommendation, ...] = ()
    replacement: Replacement | None = None  # where two bundles were given labelled rows


FilePath = str | os.PathLike[str]


def write_results(results: Results, path: Path) -> None:
    content = encode_document(results)
    with atomic_file(path) as stream:
        stream.write(content + b"\n")


def read_results(path: FilePath) -> Results:
    """Read a file that `edgeuq bench -o` wrote."""
    try:
        if Path(path).stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES:,} bytes")
        content = Path(path).read_bytes()
        results = decode_document(Results, content, FORMAT, "edgeuq results")
        _check(results)
    except OSError as error:
        raise EdgeuqError(
            f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
        ) from error
    except NewerFormatError as error:
        raise EdgeuqError(
            f"Cannot read {path}: {error}. "
            "Upgrade edgeuq, or run the bench again with this version."
        ) from error
    except ValueError as error:
        raise EdgeuqError(
            f"Cannot read {path}: {first_line(error)}. Name a file that `edgeuq bench -o` wrote."
        ) from error
    return results


def _check(results: Results) -> None:
    """What the report relies on, beyond each field's type."""
    if not results.runs or not all(run.methods for run in results.runs):
        raise ValueError("its measurements are missing")
    if any(run.task not in TASKS for run in results.runs):
        raise ValueError("it is of a task that this edgeuq does not know")
    counts = [[each.rows for each in run.exits] for run in results.runs if run.exits]
    if any(min(rows) < 0 or not any(rows) for rows in counts):
        raise ValueError("its numbers of rows at the exits are impossible")
    for method in (method for run in results.runs for method in run.methods):
        if not method.name.isprintable():
            raise ValueError(f"{method.name!r} cannot be a method's name")
        if not all(map(_has_whole_intervals, filter(None, (method.raw, method.calibrated)))):
            raise ValueError(f"the intervals of {method.name} are incomplete")
    if any(not each.chosen.name for each in results.recommendations):
        raise ValueError("it recommends a method without a name")


def _has_whole_intervals(quality: Quality) -> bool:
    if quality.curves.keys().isdisjoint(_INTERVAL_CURVES):
        return True
    lengths = {len(quality.curves.get(name, ())) for name in _INTERVAL_CURVES}
    return len(lengths) == 1 and 0 not in lengths
