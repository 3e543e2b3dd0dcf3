"""Results as tables, which the terminal and the page each lay out in their own way."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from edgeuq.bench.presentation.wording import metric_title, milliseconds
from edgeuq.bench.quality.judgement import MetricTable, judge_of
from edgeuq.bench.results import Estimate, MethodResult, Quality, Run, Settings

Cell = str | Estimate
Row = Sequence[Cell]
Runs = Mapping[str, Run]  # by the heading that tells each from the others

_MISSING = "-"


@dataclass(frozen=True)
class FigureTable:
    title: str
    note: str
    header: Sequence[str]
    groups: Mapping[str, Sequence[Row]]  # under their headings


def figure_text(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3f}"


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
    section: Literal["predictions", "intervals", "decisions"],
    settings: Settings,
    *,
    wide: bool = False,
) -> FigureTable | None:
    """One of the tables that the runs' task defines. Runs that were judged share their task."""
    table: MetricTable | None = next(
        (getattr(judge_of(run.task), section) for run in runs.values()), None
    )
    if table is None:
        return None
    note = table.note.format(coverage=settings.coverage, max_error=settings.max_error)
    wanted = [name for name in table.metrics if wide or name not in table.on_page_only]
    return _metric_table(table.title, note, wanted, _by_method(runs))


def measure_table(runs: Runs) -> FigureTable | None:
    return _metric_table(
        "Measures of uncertainty",
        "Higher is better for AUROC, where 0.5 is chance; lower is better for the others.",
        ("error_auroc", "aurc", "ood_auroc", "ood_fpr95"),
        {
            heading: {n.replace("_", "-"): each.metrics for n, each in quality.measures.items()}
            for heading, quality in named_qualities(runs, qualities)
        },
    )


def holdout_table(runs: Runs) -> FigureTable | None:
    groups: dict[str, list[Row]] = {}
    header: list[str] = []
    for heading, quality in named_qualities(runs, default_quality):
        for name, measure in quality.measures.items():
            accuracy, f1 = (
                measure.curves.get(f"holdout_{n}", ()) for n in ("accuracy", "macro_f1")
            )
            if cells := [f"{a.y:.3f}/{f.y:.3f}" for a, f in zip(accuracy, f1, strict=False)]:
                header = [f"{point.x:.0%} out" for point in accuracy]
                groups.setdefault(heading, []).append([name.replace("_", "-"), *cells])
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
    return (
        FigureTable("By label", "The hardest labels come first.", header, groups)
        if groups
        else None
    )


def latency_table(runs: Runs) -> FigureTable:
    def row(method: MethodResult) -> Row:
        latency = method.latency
        times = map(milliseconds, (latency.p50_ms, latency.p95_ms, latency.p99_ms))
        rate = f"{latency.rows_per_second:,.{0 if latency.rows_per_second >= 100 else 1}f}"
        cost = latency.relative_cost
        return [method.name, *times, f"{cost.value:g}" if cost.low == cost.high else cost, rate]

    fewest = min(method.latency.timings for run in runs.values() for method in run.methods)
    return FigureTable(
        "Latency",
        f"One row at a time, from at least {fewest:,} timings each; rows/s is in batches.",
        ["", "p50 ms", "p95 ms", "p99 ms", "x softmax", "rows/s"],
        {title: [row(method) for method in run.methods] for title, run in runs.items()},
    )


def cost_table(runs: Runs) -> FigureTable:
    def row(method: MethodResult) -> Row:
        latency, footprint = method.latency, method.footprint
        times = map(milliseconds, (latency.preprocess_ms, latency.encoder_ms, latency.head_ms))
        load = milliseconds(footprint.load_ms) if footprint else _MISSING
        peak = footprint and footprint.peak_memory_bytes
        return [method.name, *times, load, f"{peak / 2**20:,.0f}" if peak else _MISSING]

    return FigureTable(
        "Time and memory",
        "Median parts of one row's time; an ensemble's further encoders count as its head. "
        "Load time and peak memory are a new process's.",
        ["", "preprocess ms", "encoder ms", "head ms", "load ms", "peak MiB"],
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


def _heading(runs: Runs, title: str, name: str) -> str:
    return f"{title}: {name}" if len(runs) > 1 else name


def _by_method(runs: Runs) -> dict[str, dict[str, dict[str, Estimate]]]:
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
                cells: list[Cell] = [figures.get(metric, _MISSING) for metric in shown]
                filled.setdefault(heading, []).append([name, *cells])
    return (
        FigureTable(title, note, ["", *(metric_title(name) for name in shown)], filled)
        if shown
        else None
    )
