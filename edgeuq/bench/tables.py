"""Results as tables, which the terminal and the page each lay out in their own way."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from edgeuq.bench.advice import Pick, deferrals
from edgeuq.bench.events import METRICS, OF_WINDOWS
from edgeuq.bench.formatting import (
    EQUALS,
    Written,
    distinct_measures,
    exit_title,
    metric_title,
    milliseconds,
    percent,
    without_repeats,
    written,
)
from edgeuq.bench.results import Estimate, MethodResult, Quality, Run, Settings
from edgeuq.bench.tasks import JUDGES
from edgeuq.bench.tasks.judge import MetricTable
from edgeuq.uncertainty.evidence import as_percent

Cell = str | Written
Row = Sequence[Cell]
Runs = Mapping[str, Run]  # by the heading that tells each from the others

Figures = dict[str, dict[str, dict[str, Estimate]]]  # by heading, line and metric

_MISSING = "-"


@dataclass(frozen=True)
class FigureTable:
    title: str
    note: str
    header: Sequence[str]
    groups: Mapping[str, Sequence[Row]]  # under their headings


def qualities(method: MethodResult) -> dict[str, Quality]:
    """By name; the last is what `edgeuq score` gives."""
    if method.raw and method.calibrated:
        return {f"{method.name}, raw": method.raw, f"{method.name}, calibrated": method.calibrated}
    only = method.raw or method.calibrated
    return {method.name: only} if only else {}


def default_quality(method: MethodResult) -> dict[str, Quality]:
    return dict(list(qualities(method).items())[-1:])


def task_table(
    runs: Runs,
    section: Literal["predictions", "intervals", "sets"],
    settings: Settings,
    *,
    wide: bool = False,
) -> FigureTable | None:
    """One of the tables that the runs' task defines. Runs that were judged share their task."""
    table: MetricTable | None = next(
        (getattr(JUDGES[run.task], section) for run in runs.values()), None
    )
    if table is None:
        return None
    note = table.note.format(coverage=settings.coverage)
    wanted = [name for name in table.metrics if wide or name not in table.on_page_only]
    found = _metric_table(table.title, note, wanted, groups := _by_method(runs))
    if found is None or not (own := _of_each_target(groups, wanted)):
        return found
    note += " A method's line is over all targets, each in units of its standard deviation."
    return _metric_table(table.title, note, wanted, own)


def _of_each_target(groups: Figures, wanted: Sequence[str]) -> Figures:
    """With a line for each of several targets under its method's. Empty without such."""
    lines: Figures = {}
    for heading, methods in groups.items():
        for method, figures in methods.items():
            lines.setdefault(heading, {})[method] = figures
            for metric, _, target in (name.partition(":") for name in figures):
                if target and metric in wanted:
                    line = lines[heading].setdefault(f"{method}: {target}", {})
                    line[metric] = figures[f"{metric}:{target}"]
    return {} if lines == {name: rows for name, rows in groups.items() if rows} else lines


def deferral_table(runs: Runs, settings: Settings, picked: Iterable[Pick]) -> FigureTable | None:
    """Each calibrated method by its default measure, and by the one that an action names."""
    named = [(p.run.bundle, p.method.name, p.deferring.measure) for p in picked if p.deferring]

    def rows(run: Run) -> Iterator[Row]:
        for method in run.methods:
            quality = method.calibrated or Quality()
            for found in deferrals(quality, settings):
                is_default = found.measure in ("", next(iter(quality.measures), ""))
                if is_default or (run.bundle, method.name, found.measure) in named:
                    yield [
                        method.name + f" by {found.measure.replace('_', '-')}" * (not is_default),
                        as_percent(found.max_error) if found.max_error else _MISSING,
                        written("deferred", found.deferred),
                        _cell("accepted_error", found.accepted_error),
                    ]

    groups = {title: found for title, run in runs.items() if (found := list(rows(run)))}
    note = "With the limits that were given."
    if settings.max_error is not None:
        note = (
            f"With `--max-error {settings.max_error:g}`, or the nearest limit that a method's "
            f"calibration supports{', and the other limits' * bool(settings.other_limits)}. Rows "
            "are ranked by the default measure, unless one is named."
        )
    header = ["", "limit", "deferred", "error of the rest"]
    return FigureTable("Deferral", note, header, groups) if groups else None


def event_table(runs: Runs) -> FigureTable | None:
    groups = {
        heading: {
            name: {each: found for each in METRICS if (found := quality.metrics.get(prefix + each))}
            for name, prefix in (("raw windows", OF_WINDOWS), ("events", ""))
        }
        for heading, quality in named_qualities(runs, default_quality)
    }
    note = (
        "With `--events`, and with each run of windows as an event. Intervals are over recordings. "
        "Without times, a sample counts as a second."
    )
    return _metric_table("Events", note, METRICS, groups)


def measure_table(runs: Runs) -> FigureTable | None:
    groups = {
        heading: {n: each.metrics for n, each in distinct_measures(quality, with_ood=True).items()}
        for heading, quality in named_qualities(runs, _distinct_rankings)
    }
    note = (
        "AUROC is the chance that a wrong row, or an out-of-distribution (OOD) one, is ranked less "
        "certain than another: higher is better, and 0.5 is chance. Lower is better for the others."
    )
    if any(EQUALS in name for rows in groups.values() for name in rows):
        note += " Measures that are joined by = rank these rows alike."
    metrics = ("error_auroc", "aurc", "ood_auroc", "ood_fpr95")
    return _metric_table("Measures of uncertainty", note, metrics, groups)


def _distinct_rankings(method: MethodResult) -> dict[str, Quality]:
    """A calibration seldom changes how a measure ranks the rows."""
    if not (method.raw and method.calibrated):
        return qualities(method)
    changed = without_repeats(method.raw, method.calibrated)
    if not changed.measures:
        return {f"{method.name}, raw or calibrated": method.calibrated}
    return default_quality(method) | {f"{method.name}, raw, where that differs": changed}


def holdout_table(runs: Runs) -> FigureTable | None:
    groups: dict[str, list[Row]] = {}
    header: list[str] = []
    for heading, quality in named_qualities(runs, default_quality):
        for name, measure in distinct_measures(quality).items():
            accuracy, f1 = (
                measure.curves.get(f"holdout_{n}", ()) for n in ("accuracy", "macro_f1")
            )
            if cells := [f"{a.y:.3f}/{f.y:.3f}" for a, f in zip(accuracy, f1, strict=False)]:
                header = [f"{point.x:.0%} out" for point in accuracy]
                groups.setdefault(heading, []).append([name, *cells])
    note = "Accuracy/macro-F1 on the rows that remain when the least certain are held out."
    return FigureTable("Holdout", note, ["", *header], groups) if groups else None


def label_table(runs: Runs) -> FigureTable | None:
    groups = {
        heading: [
            [name, f"{label.rows:,}", f"{label.accuracy:.3f}", f"{label.confidence:.3f}"]
            for name, label in sorted(quality.labels.items(), key=lambda item: item[1].accuracy)
        ]
        for title, run in runs.items()
        for name, quality in default_quality(run.methods[0]).items()
        if (heading := _heading(runs, title, name)) and quality.labels
    }
    header = ["", "rows", "accuracy", "mean confidence"]
    note = "Each line is over the rows that truly have that label. The hardest come first."
    return FigureTable("By label", note, header, groups) if groups else None


def latency_table(runs: Runs) -> FigureTable:
    def row(method: MethodResult) -> Row:
        latency = method.latency
        times = map(milliseconds, (latency.mean_ms, latency.p50_ms, latency.p95_ms, latency.p99_ms))
        rate = f"{latency.rows_per_second:,.{0 if latency.rows_per_second >= 100 else 1}f}"
        cost = latency.relative_cost
        ratio = f"{cost.value:g}" if cost.low == cost.high else written("relative_cost", cost)
        return [method.name, *times, ratio, rate]

    fewest = min(method.latency.timings for run in runs.values() for method in run.methods)
    return FigureTable(
        "Latency",
        f"One row at a time, from at least {fewest:,} timings each. A row's time elsewhere is the "
        "mean. x softmax is the median ratio between timings of one row. rows/s is in batches.",
        ["", "mean ms", "p50 ms", "p95 ms", "p99 ms", "x softmax", "rows/s"],
        {title: [row(method) for method in run.methods] for title, run in runs.items()},
    )


def exit_table(runs: Runs) -> FigureTable | None:
    def rows(run: Run) -> Iterator[Row]:
        total = sum(each.rows for each in run.exits)
        for each in run.exits:
            name = exit_title(each.exit, run.exits[-1].exit)
            yield [name, str(each.exit), f"{each.rows:,}", percent(each.rows / total)]

    groups = {title: list(rows(run)) for title, run in runs.items() if run.exits}
    note = "Who answers with early exit, whatever the method."
    return FigureTable("Exits", note, ["", "exit", "rows", "share"], groups) if groups else None


def cost_table(runs: Runs) -> FigureTable:
    def row(method: MethodResult) -> Row:
        latency, footprint = method.latency, method.footprint
        # They are timed apart, so as times they would add up to a second figure for a row.
        parts = (latency.preprocess_ms, latency.encoder_ms, latency.head_ms)
        shares = (percent(part / sum(parts)) if sum(parts) else _MISSING for part in parts)
        load = milliseconds(footprint.load_ms) if footprint else _MISSING
        peak = footprint and footprint.peak_memory_bytes
        return [method.name, *shares, load, f"{peak / 2**20:,.0f}" if peak else _MISSING]

    return FigureTable(
        "Time and memory",
        "How the work on a typical row divides; an ensemble's further encoders count as its head. "
        "Load time and peak memory are a new process's.",
        ["", "preprocess", "encoder", "head", "load ms", "peak MiB"],
        {title: [row(method) for method in run.methods] for title, run in runs.items()},
    )


def named_qualities(
    runs: Runs, select: Callable[[MethodResult], dict[str, Quality]]
) -> Iterator[tuple[str, Quality]]:
    for title, run in runs.items():
        for method in run.methods:
            for name, quality in select(method).items():
                yield _heading(runs, title, name), quality


def distinct_in_quality(runs: Runs) -> Runs:
    """Without the runs that repeat a bundle's figures, as they should on another device."""
    figures = {title: _figures(run) for title, run in runs.items()}
    kept: list[str] = []
    for title in sorted(runs, key=lambda title: -len(figures[title])):
        if figures[title] and not any(_repeats(figures[title], figures[each]) for each in kept):
            kept.append(title)
    names = [runs[title].bundle for title in kept]
    return {
        run.bundle if names.count(run.bundle) == 1 else title: run
        for title, run in runs.items()
        if title in kept
    }


def _figures(run: Run) -> dict[object, float]:
    return {
        (run.bundle, run.weights_id, name, measure, metric): estimate.value
        for name, quality in named_qualities({"": run}, qualities)
        for measure, metrics in (
            (None, quality.metrics),
            *((measure, each.metrics) for measure, each in quality.measures.items()),
        )
        for metric, estimate in metrics.items()
    }


def _repeats(some: Mapping[object, float], others: Mapping[object, float]) -> bool:
    """To the three decimals that are shown."""
    return all(key in others and abs(value - others[key]) < 5e-4 for key, value in some.items())


def _cell(metric: str, figure: Estimate | None) -> Cell:
    return written(metric, figure) if figure else _MISSING


def _heading(runs: Runs, title: str, name: str) -> str:
    return f"{title}: {name}" if len(runs) > 1 else name


def _by_method(runs: Runs) -> Figures:
    return {
        title: {name: each.metrics for name, each in named_qualities({title: run}, qualities)}
        for title, run in runs.items()
    }


def _metric_table(
    title: str,
    note: str,
    wanted: Sequence[str],
    groups: Mapping[str, Mapping[str, Mapping[str, Estimate]]],
) -> FigureTable | None:
    """The wanted metrics that were measured, and the rows that have any of them."""
    measured = {name for rows in groups.values() for figures in rows.values() for name in figures}
    shown = [name for name in wanted if name in measured]
    filled: dict[str, list[Row]] = {}
    for heading, rows in groups.items():
        for name, figures in rows.items():
            if figures.keys() & shown:
                cells: list[Cell] = [_cell(metric, figures.get(metric)) for metric in shown]
                filled.setdefault(heading, []).append([name, *cells])
    return (
        FigureTable(title, note, ["", *(metric_title(name) for name in shown)], filled)
        if shown
        else None
    )
