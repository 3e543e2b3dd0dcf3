"""How figures, measures and remarks are written, alike in the terminal and on the page."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from edgeuq.bench.results import Estimate, Machine, MeasureQuality, Quality, Results, Run
from edgeuq.bench.tasks import JUDGES
from edgeuq.runtime.fitted_parts import CHANCE_OVERLAP
from edgeuq.spelling import option

# Shares that a user compares with a limit, which is given in percent too.
_PERCENTS = {"coverage", "interval_coverage", "deferred", "accepted_error", "events_missed"}
_MOST_DECIMALS = 6

EQUALS = " = "  # between the names on a shared line

_SHARED_TITLES = {
    "nll": "NLL",
    "error_auroc": "error AUROC",
    "aurc": "AURC",
    "ood_auroc": "OOD AUROC",
    "ood_fpr95": "FPR95",
    "events_missed": "missed",
    "false_alarms": "false alarms an hour",
    "event_delay": "delay, s",
}


@dataclass(frozen=True)
class Written:
    """An estimate as text."""

    value: str
    low: str
    high: str
    radius: str  # the longer side of the interval


def written(metric: str, figure: Estimate) -> Written:
    radius = max(figure.high - figure.value, figure.value - figure.low)
    if metric in _PERCENTS:
        ends = (percent(figure.value), percent(figure.low), percent(figure.high))
        return Written(*ends, f"{100 * radius:.1f}")
    numbers = (figure.value, figure.low, figure.high)
    style = (
        ",.1f"
        if metric in ("false_alarms", "event_delay") and figure.high >= 1
        else _style(max(map(abs, numbers)))
    )
    value, low, high = (format(number, style) for number in numbers)
    radius_text = format(radius, style)
    return Written(value, low, high, radius_text[1:] if radius_text[:2] == "0." else radius_text)


def percent(share: float) -> str:
    """One row in ten thousand is not none."""
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def milliseconds(value: float) -> str:
    """About three significant digits, and never an exponent."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"


def _style(size: float) -> str:
    """At least two significant digits, since a regression's figures are in the target's units."""
    if size >= 1000:
        return ",.0f"
    decimals = max(3, 1 - math.floor(math.log10(size))) if size else 3
    return f".{decimals}f" if decimals <= _MOST_DECIMALS else ".1e"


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


def metric_title(metric: str) -> str:
    titles = (_SHARED_TITLES, *(judge.titles for judge in JUDGES.values()))
    return next((each[metric] for each in titles if metric in each), metric)


def remarks(results: Results) -> list[str]:
    """What is worth knowing, but too slight to change how the figures should be read."""
    texts = (
        f"{_seen_text(results, run)}. Files that were drawn apart often share a few."
        for run in results.runs
        if run.rows_seen_in_fitting and results.data and not _overlaps(results, run)
    )
    return list(dict.fromkeys(texts))


def cautions(results: Results) -> list[str]:
    """What changes how the figures should be read."""
    return list(dict.fromkeys(text for run in results.runs for text in _cautions(results, run)))


def _cautions(results: Results, run: Run) -> Iterator[str]:
    if _overlaps(results, run):
        yield (
            f"{_seen_text(results, run)}, so its figures may be too good. Bench on rows that it "
            "has not seen."
        )
    for data, count in ((results.data, run.truncated), (results.ood, run.ood_truncated)):
        if data and count:
            yield (
                f"{count:,} of the {data.rows:,} rows of {data.name} were cut to the length "
                f"limit of {run.bundle}."
            )
    if run.heavy_nodes_on_cpu:
        nodes = ", ".join(f"{count} {name}" for name, count in run.heavy_nodes_on_cpu.items())
        yield (
            f"On {run.device}, heavy nodes of {run.bundle} ran on the CPU ({nodes}), so its "
            f"timings are partly the CPU's. Try another {option('--precision')} at export, or "
            "another device."
        )


def _overlaps(results: Results, run: Run) -> bool:
    """By the share at which `calibrate` warns of rows that a fit saw."""
    return (
        results.data is not None and run.rows_seen_in_fitting > CHANCE_OVERLAP * results.data.rows
    )


def _seen_text(results: Results, run: Run) -> str:
    assert results.data is not None
    count, data = run.rows_seen_in_fitting, results.data
    return (
        f"{count:,} of the {data.rows:,} rows of {data.name} {'was' if count == 1 else 'were'} "
        f"used to calibrate or fit {run.bundle}"
    )


def data_text(results: Results) -> str:
    if results.data is None:
        return "generated inputs"
    labelled = "labelled" if results.data.labelled else "unlabelled"
    text = f"{results.data.name}, {results.data.rows:,} {labelled} rows"
    if results.ood:
        text += f", against {results.ood.rows:,} out-of-distribution rows from {results.ood.name}"
    return text


def machine_text(machine: Machine) -> str:
    cores = f"{machine.cores} {'core' if machine.cores == 1 else 'cores'}"
    memory = [f"{machine.memory_bytes / 2**30:.1f} GiB"] if machine.memory_bytes else []
    return ", ".join([machine.processor, cores, *memory, *machine.gpus, machine.system])


def exit_title(depth: int, full_depth: int) -> str:
    return {0: "the student", full_depth: "the full model"}.get(depth, f"after block {depth}")
