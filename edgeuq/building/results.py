"""What a build gives back."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class BuiltVariant:
    """One way to score that was tried. The figures from labels had no part in the choice."""

    name: str
    method: str
    device: str  # the fastest for it here
    milliseconds: float  # for one row
    size: int  # in bytes, without novelty and calibration
    metric: str  # accuracy, micro-F1 or RMSE
    figure: float
    deferred: float | None  # the share of the labelled rows; None if they do not support the limits
    is_affordable: bool  # by the comparison without labels
    is_chosen: bool


@dataclass(frozen=True, kw_only=True)
class BuildResult:
    """What `build` wrote, and what it tried."""

    path: Path
    promise: str
    deferred: float  # the share of rows that it expects to defer
    variants: tuple[BuiltVariant, ...]
    left_out: tuple[str, ...]  # each step that it passed over, with the reason
    report: Path | None
