"""What a caller asks of scoring. `runtime/plan.py` resolves it against a bundle."""

from collections.abc import Collection
from dataclasses import dataclass, field
from numbers import Real

from edgeuq.errors import OptionError
from edgeuq.spelling import option
from edgeuq.uncertainty.samplers import Sampling


@dataclass(frozen=True)
class ScoreOptions:
    """Each field is the argument of `Predictor.score` with the same name."""

    sampling: Sampling = field(default_factory=Sampling)
    measure: str | None = None
    raw: bool = False
    coverage: float | None = None
    max_error: float | None = None
    keep_top: bool = False

    def __post_init__(self) -> None:
        for flag, level in (("--coverage", self.coverage), ("--max-error", self.max_error)):
            if level is None:
                continue
            check_share(flag, level)
            if self.raw:
                raise OptionError(
                    f"{option(flag)} needs the calibration that {option('--raw')} turns off. Drop "
                    "one."
                )
        if self.keep_top and self.coverage is None:
            raise OptionError(
                f"{option('--keep-top')} changes the sets that {option('--coverage')} gives. Add "
                f"{option('--coverage')}."
            )
        if self.sampling.masks != "stratified" and not self.raw:
            raise OptionError("Calibrations are for stratified masks only. Add raw=True.")

    @property
    def decides(self) -> bool:
        """Whether it asks for what only a calibration can give."""
        return self.coverage is not None or self.max_error is not None


def check_share(flag: str, level: float) -> None:
    if not (isinstance(level, Real) and 0 < level < 1):
        raise OptionError(f"{option(flag)} must lie above 0 and below 1, not {level!r}.")


def check_choice(flag: str, chosen: str, choices: Collection[str]) -> None:
    if chosen not in choices:
        raise OptionError(f"{option(flag)} must be one of {', '.join(choices)}, not {chosen!r}.")
