"""Measures that rank the rows alike, as most do with two classes, and so share one line."""

from dataclasses import replace

from edgeuq.bench.presentation.numbers import written
from edgeuq.bench.results import MeasureQuality, Quality

EQUALS = " = "  # between the names on a shared line


def distinct_measures(quality: Quality, *, with_ood: bool = False) -> dict[str, MeasureQuality]:
    """Under all the names that each stands for. The default measure stays first."""
    names: dict[object, list[str]] = {}
    for name, measure in quality.measures.items():
        names.setdefault(_as_shown(measure, with_ood), []).append(name)
    return {
        EQUALS.join(alike).replace("_", "-"): quality.measures[alike[0]] for alike in names.values()
    }


def without_repeats(quality: Quality, shown: Quality) -> Quality:
    """Only those of its measures that rank the rows otherwise than they do in `shown`."""
    before = {name: _as_shown(each, with_ood=True) for name, each in shown.measures.items()}
    kept = {
        name: each
        for name, each in quality.measures.items()
        if _as_shown(each, with_ood=True) != before.get(name)
    }
    return replace(quality, measures=kept)


def _as_shown(measure: MeasureQuality, with_ood: bool) -> object:
    """Rounding breaks ties differently in each measure, so exact figures would seldom agree."""
    judged = ("error_auroc", "aurc", "holdout_", *("ood_",) * with_ood)
    figures = sorted(item for item in measure.metrics.items() if item[0].startswith(judged))
    return (
        tuple((name, written(name, figure).value) for name, figure in figures),
        tuple(f"{point.y:.3f}" for point in measure.curves.get("holdout_macro_f1", ())),
    )
