"""Charts as inline SVG. Their legends are left to the page, where long names can wrap."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from edgeuq.bench.advice import Pick
from edgeuq.bench.events import SPANS
from edgeuq.bench.formatting import EQUALS, distinct_measures, metric_title, percent, written
from edgeuq.bench.results import Estimate, MethodResult, Point, Quality
from edgeuq.bench.tables import Runs, default_quality, named_qualities, qualities
from edgeuq.uncertainty.evidence import as_percent

# Okabe and Ito's colours, which stay apart for colour-blind readers, and then three more.
_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#222222", "#8c6d31", "#6a3d9a", "#999999"),
)
_MARKERS = {
    "o": "\N{WHITE CIRCLE}",
    "s": "\N{WHITE SQUARE}",
    "^": "\N{WHITE UP-POINTING TRIANGLE}",
    "D": "\N{WHITE DIAMOND}",
    "v": "\N{WHITE DOWN-POINTING TRIANGLE}",
}
_LINE = "\N{BOX DRAWINGS HEAVY HORIZONTAL}"
DOT = "\N{BLACK CIRCLE}"
_DASHES = "\N{BOX DRAWINGS HEAVY DOUBLE DASH HORIZONTAL}"
INK, _FAINT, _CHOSEN = "#57606a", "#e6e9ec", "#222222"
_HEIGHT = 2.8  # inches
FEWEST_IN_A_BIN = 20  # the accuracy of fewer rows is mostly noise
_TRADE_OFFS = ("accuracy", "nll", "ece", "rmse")


@dataclass(frozen=True)
class Key:
    colour: str
    symbol: str
    name: str


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str
    legend: Sequence[Key]


def reliability_charts(runs: Runs, x: str, y: str) -> Iterator[Chart]:
    charts = {
        f"{title}: {method.name}": {
            f"{name}: ECE {written('ece', quality.metrics['ece']).value}": pooled(points)
            for name, quality in qualities(method).items()
            if (points := quality.curves.get("reliability")) and "ece" in quality.metrics
        }
        for title, run in runs.items()
        for method in run.methods
    }
    drawn = (point for curves in charts.values() for each in curves.values() for point in each)
    start = min([0.8, *(min(point.x, point.y) for point in drawn)])  # one scale for all
    for title, curves in charts.items():
        if curves:
            yield _reliability(title, curves, start, new_axes(x, y))


def pooled(bins: Sequence[Point]) -> list[Point]:
    """Neighbouring bins, merged from the left until each is large enough. No row is left out."""
    pools: list[Point] = []
    for each in bins:
        is_open = pools and pools[-1].rows < FEWEST_IN_A_BIN
        pools.append(_merged(pools.pop(), each) if is_open else each)
    if pools[1:] and pools[-1].rows < FEWEST_IN_A_BIN:
        pools[-2:] = [_merged(*pools[-2:])]
    return pools


def _merged(one: Point, other: Point) -> Point:
    rows = one.rows + other.rows
    share = other.rows / max(rows, 1)
    return Point(one.x + share * (other.x - one.x), one.y + share * (other.y - one.y), rows)


def _reliability(
    title: str, curves: Mapping[str, Sequence[Point]], start: float, axes: Axes
) -> Chart:
    axes.plot([0, 1], [0, 1], color=INK, linewidth=0.8, linestyle="--")
    legend = []
    for at, (name, points) in enumerate(curves.items()):
        colour = colour_at(len(curves) - 1 - at)
        x, y = [point.x for point in points], [point.y for point in points]
        total = sum(point.rows for point in points)
        areas = [6 + 300 * point.rows / max(total, 1) for point in points]
        axes.plot(x, y, color=colour, linewidth=1, alpha=0.5)
        axes.scatter(x, y, areas, color=colour, alpha=0.8, linewidths=0, clip_on=False)
        legend.append(Key(colour, DOT, name))
    margin = 0.06 * (1 - start)
    axes.set(xlim=(start - margin, 1 + margin), ylim=(start - margin, 1 + margin))
    return Chart(title, as_svg(axes), legend)


def risk_coverage_charts(runs: Runs) -> Iterator[Chart]:
    judged = list(named_qualities(runs, default_quality))
    names = (name.replace("_", "-") for _, quality in judged for name in quality.measures)
    measures = list(dict.fromkeys(names))
    # One scale for all, near the error of keeping every row: only a useless measure leaves it.
    curves = [m.curves.get("risk_coverage") for _, q in judged for m in q.measures.values()]
    top = 1.3 * max((points[-1].y for points in curves if points), default=0) or 0.01
    for title, quality in judged:
        if any("risk_coverage" in measure.curves for measure in quality.measures.values()):
            yield _risk_coverage(title, quality, measures, top)


def promise_charts(picked: Sequence[Pick]) -> Iterator[Chart]:
    """Error against the share accepted, with the limit and the point that keeps it."""
    for each in picked:
        found, quality = each.deferring, each.method.calibrated
        if not (found and found.max_error and found.accepted_error and quality):
            continue
        curve = quality.measures[found.measure].curves.get("risk_coverage", ())
        points = [point for point in curve if point.rows >= FEWEST_IN_A_BIN] or curve
        x, y = [point.x for point in points], [point.y for point in points]
        accepted, error = 1 - found.deferred.value, found.accepted_error
        axes, (line, limit) = new_axes("rows accepted", "errors among them"), _COLOURS[:2]
        axes.plot(x, y, color=line, linewidth=2)
        axes.axhline(found.max_error, color=limit, linewidth=1.4, linestyle="--")
        axes.plot(
            [accepted] * 2, [error.low, error.high], color=_CHOSEN, linewidth=1.2, clip_on=False
        )
        axes.plot(accepted, error.value, "o", color=_CHOSEN, markersize=8, clip_on=False)
        top = 1.2 * max(found.max_error, error.high, *y[-1:])
        axes.set(xlim=(0, 1), ylim=(-0.04 * top, top))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        legend = [
            Key(line, _LINE, "the most certain rows first"),
            Key(limit, _DASHES, f"the limit, {as_percent(found.max_error)}"),
            Key(
                _CHOSEN, DOT, f"chosen: {percent(accepted)} accepted, {percent(error.value)} wrong"
            ),
        ]
        yield Chart("What the promise costs", as_svg(axes), legend)


def recording_charts(picked: Sequence[Pick]) -> Iterator[Chart]:
    for quality in (each for one in picked for each in default_quality(one.method).values()):
        for whole in quality.curves.get("recording", ()):
            axes = new_axes("seconds, or samples", "", 1.9)
            for at, name in enumerate(SPANS):
                spans = [(each.x, each.y - each.x) for each in quality.curves.get(name, ())]
                axes.broken_barh(
                    spans,
                    (at - 0.3, 0.6),
                    color=(_CHOSEN, _COLOURS[5], _COLOURS[0])[at],
                    linewidth=0,
                )
            axes.set_yticks(range(len(SPANS)), ["truth", "windows", "events"])
            axes.set(xlim=(0, whole.y or 1), ylim=(len(SPANS) - 0.5, -0.5))
            axes.grid(False, axis="y")
            yield Chart(
                "A recording of median quality. An event is drawn from its raising.",
                as_svg(axes),
                (),
            )


def latency_chart(runs: Runs) -> Chart:
    """A bar for each method's mean time, with a line out to its p95."""
    bars = [(at, method) for at, run in enumerate(runs.values()) for method in run.methods]
    axes = new_axes(
        "ms for one row: mean, and a line to p95", "", max(_HEIGHT, 0.8 + 0.25 * len(bars))
    )
    for position, (at, method) in enumerate(bars):
        latency = method.latency
        axes.barh(position, latency.mean_ms, 0.5, color=colour_at(at))
        axes.plot([latency.mean_ms, latency.p95_ms], [position] * 2, color=INK, linewidth=1)
    axes.set_yticks(range(len(bars)), [method.name for _, method in bars], parse_math=False)
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    legend = [Key(colour_at(at), _LINE, title) for at, title in enumerate(runs)]
    return Chart("Latency per device", as_svg(axes), legend)


def trade_off_charts(runs: Runs) -> Iterator[Chart]:
    """Each method as `edgeuq score` runs it: a colour for its run, and a shape for its name."""
    names = list(dict.fromkeys(method.name for run in runs.values() for method in run.methods))
    shapes = {name: list(_MARKERS)[at % len(_MARKERS)] for at, name in enumerate(names)}
    legend = [Key(colour_at(at), _LINE, title) for at, title in enumerate(runs)]
    legend += [Key(INK, _MARKERS[shape], name) for name, shape in shapes.items()]
    for metric in _TRADE_OFFS:
        points = [
            (colour_at(at), method, quality.metrics[metric])
            for at, run in enumerate(runs.values())
            for method in run.methods
            for quality in default_quality(method).values()
            if metric in quality.metrics
        ]
        if points:
            svg = _trade_off(metric_title(metric), points, shapes)
            yield Chart(f"Quality against latency: {metric_title(metric)}", svg, legend)


def _risk_coverage(title: str, quality: Quality, measures: Sequence[str], top: float) -> Chart:
    axes = new_axes("rows kept, most certain first", "errors among them")
    legend = []
    for at, (name, measure) in enumerate(distinct_measures(quality).items()):
        colour = colour_at(measures.index(name.partition(EQUALS)[0]))
        curve = measure.curves.get("risk_coverage", ())
        points = [point for point in curve if point.rows >= FEWEST_IN_A_BIN] or curve
        x, y = [point.x for point in points], [point.y for point in points]
        axes.plot(x, y, color=colour, linewidth=1.1 if at else 2.2, zorder=2 if at else 3)
        legend.append(Key(colour, _LINE, name))
    axes.set(xlim=(0, 1), ylim=(-0.04 * top, top))  # a curve without errors must show
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return Chart(title, as_svg(axes), legend)


def _trade_off(
    metric: str, points: Sequence[tuple[str, MethodResult, Estimate]], shapes: Mapping[str, str]
) -> str:
    axes = new_axes("mean milliseconds for one row", metric)
    for colour, method, figure in points:
        time = method.latency.mean_ms
        axes.plot([time] * 2, [figure.low, figure.high], color=colour, linewidth=1, alpha=0.5)
        axes.plot(time, figure.value, shapes[method.name], color=colour, mfc="none", mew=1.5, ms=8)
    times = [method.latency.mean_ms for _, method, _ in points]
    if max(times) > 30 * min(times) > 0:
        axes.set_xscale("log")
    else:
        axes.set_xlim(0, 1.15 * max(times))
    return as_svg(axes)


def colour_at(position: int) -> str:
    return _COLOURS[position % len(_COLOURS)]


def new_axes(x: str, y: str, height: float = _HEIGHT) -> Axes:
    """Little wider than a phone, so that the text is never scaled down far."""
    axes = Figure((4.6, height), layout="constrained").add_subplot(axisbelow=True)
    axes.set_xlabel(x, color=INK)
    axes.set_ylabel(y, color=INK)
    axes.tick_params(colors=INK, length=0, labelsize=9)
    axes.grid(color=_FAINT)
    axes.spines[:].set_visible(False)
    return axes


def as_svg(axes: Axes) -> str:
    stream = io.StringIO()
    figure = axes.figure
    assert isinstance(figure, Figure)
    unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(stream, format="svg", transparent=True, metadata=unsigned)
    svg = stream.getvalue()
    # Every chart names its groups alike, and on one page the names would repeat.
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])
