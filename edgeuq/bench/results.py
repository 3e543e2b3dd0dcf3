"""What a bench measured. These classes are the stored format; docs/bench.md describes it.

Metrics, measures and curves are keyed by name, so a new method or task needs no new field.
"""

from dataclasses import dataclass, field

FORMAT = "edgeuq-results"
FORMAT_VERSION = 2  # the newest; results are stored in the oldest that knows their tasks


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


@dataclass(frozen=True, kw_only=True)
class Run:
    """One bundle on one device."""

    bundle: str
    weights_id: str
    precision: str
    task: str
    device: str
    provider: str
    truncated: int = 0
    ood_truncated: int = 0
    rows_seen_in_fitting: int = 0
    heavy_nodes_on_cpu: dict[str, int] = field(default_factory=dict)  # by operator
    methods: tuple[MethodResult, ...]


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One way to score, and its figure for one purpose."""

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
    max_error: float


@dataclass(frozen=True, kw_only=True)
class Results:
    """The outcome of one `edgeuq bench`."""

    format: str = FORMAT
    format_version: int = 1
    created: str
    machine: Machine
    settings: Settings
    data: Data | None = None  # None where the inputs were generated
    ood: Data | None = None
    runs: tuple[Run, ...]
    recommendations: tuple[Recommendation, ...] = ()
