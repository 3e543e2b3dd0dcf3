"""The novelty that is fitted to a bundle's exits, and which of an exit's outputs it reads."""

from edgeuq.bundle import Bundle, Manifest
from edgeuq.bundle.parts import damaged, read_part
from edgeuq.errors import OptionError
from edgeuq.runtime import fitted_parts
from edgeuq.spelling import option
from edgeuq.uncertainty.exits import ExitNovelty, exit_output
from edgeuq.uncertainty.novelty import INPUT


def views_by_exit(manifest: Manifest) -> dict[str, tuple[str, ...]]:
    """For each value of `exit`. Empty without exits, or if they offer no views."""
    if (plan := manifest.early_exit) is None:
        return {}
    views = {}
    for stage, way_out in zip(plan.stages, plan.exits, strict=False):
        own = tuple(exit_output(way_out.block, part) for part in ("features", "mean"))
        if not set(own).issubset(stage.outputs):
            return {}
        views[str(way_out.block)] = own
    return views | {str(manifest.full_depth): tuple(manifest.encoders[0].views)}


def read_exit_novelty(bundle: Bundle) -> ExitNovelty | None:
    if (part := fitted_parts.novelty_part(bundle, early_exit=True)) is None:
        return None
    fit = read_part(bundle, part, ExitNovelty)
    read = {at: tuple(each.views) for at, each in fit.by_exit.items()}
    if read != views_by_exit(bundle.manifest):
        raise damaged(bundle, part, "it reads other views than the exits offer")
    return fit


def check_statistics(bundle: Bundle, fit: ExitNovelty, width: int) -> None:
    if any(each.reads.get(INPUT, width) != width for each in fit.by_exit.values()):
        part = fitted_parts.novelty_part(bundle, early_exit=True)
        assert part is not None
        raise damaged(bundle, part, "its statistics are not those of this model's input")


def refuse_deep_measure(bundle: Bundle, measure: str | None) -> None:
    leave_out = f"leave out {option('--early-exit')}"
    if measure == "energy":
        raise OptionError(
            "The measure energy needs every row to go through the whole encoder. Choose another "
            f"measure, or {leave_out}."
        )
    if measure in ("novelty", "hybrid") and not fitted_parts.novelty_part(bundle, early_exit=True):
        remedy = "Add it with `edgeuq fit novelty TRAIN`"
        if not views_by_exit(bundle.manifest):
            remedy = "They offer no features for it, so run `edgeuq fit exits DATA` again"
        raise OptionError(f"The exits of {bundle.name} have no novelty. {remedy}, or {leave_out}.")
