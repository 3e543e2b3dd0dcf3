"""A stream as charts: over real time, and each subject's events along the rows."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from edgeuq.bench.charts import DOT, Chart, Key, as_svg, colour_at, new_axes
from edgeuq.monitor.state import StreamSummary, SubjectHistory
from edgeuq.monitor.timeline import seconds_of

_ALARM = "#b42318"
_ALARM_KEY = Key(_ALARM, "\N{BLACK DOWN-POINTING TRIANGLE}", "alarm")
_DAY = 86_400  # Matplotlib counts days since 1970
_MOST_POINTS = 32
_TRIALS_A_POINT = 50  # with fewer, a line shows mostly noise


def history_charts(summary: StreamSummary) -> Iterator[Chart]:
    for subject in summary.subjects:
        if any(sum(event.trials) > 0 for event in subject.events):
            yield _history(summary, subject)


def time_charts(summary: StreamSummary) -> Iterator[Chart]:
    """The share deferred and each measured promise, with a colour for each version."""
    if not summary.periods:
        return
    versions = list(
        dict.fromkeys([e.version for e in summary.periods] + [e.version for e in summary.measured])
    )
    start, size = summary.periods[0].start, summary.period_seconds
    span = (start, summary.periods[-1].start + summary.period_seconds)
    step = summary.period_seconds * -(-(span[1] - start) // (summary.period_seconds * _MOST_POINTS))
    axes, highest = _time_axes("deferred", span), 0.0
    for at, version in enumerate(versions):
        own = [
            ((e.start - start) // step, e.deferred, e.rows)
            for e in summary.periods
            if e.version == version
        ]
        places, deferred, rows = np.array(own, int).reshape(-1, 3).T
        counts = np.bincount(places, rows)
        shares = np.bincount(places, deferred) / np.where(counts, counts, np.nan)
        if own:
            edges = np.minimum(start + step * np.arange(len(counts) + 1), span[1]) / _DAY
            axes.stairs(shares, edges, baseline=None, color=colour_at(at), linewidth=1.6)
            highest = max(highest, np.nanmax(shares))
    times = [each for each in seconds_of(a.time for a in summary.alarms) if not np.isnan(each)]
    for seconds in times:
        _mark_alarm(axes, seconds / _DAY)
    axes.set_ylim(0, min(1.15 * highest or 0.01, 1.04))
    keys = [Key(colour_at(at), DOT, f"version {version}") for at, version in enumerate(versions)]
    yield Chart("Rows that were deferred", as_svg(axes), keys + [_ALARM_KEY] * bool(times))
    for name in dict.fromkeys(each.name for each in summary.measured if each.rate is not None):
        axes, found = _time_axes("measured", span), [e for e in summary.measured if e.name == name]
        for each in found:
            colour, ends = (
                colour_at(versions.index(each.version)),
                np.array([each.start // size, each.end // size + 1]) * size / _DAY,
            )
            axes.plot(ends, [each.limit] * 2, "--", color=_ALARM, linewidth=1)
            if each.rate is not None:
                axes.fill_between(ends, each.low, each.high, color=colour, alpha=0.15, linewidth=0)
                axes.plot(ends, [each.rate] * 2, color=colour, linewidth=1.6, marker="|")
        axes.set_ylim(0, min(1.15 * max(max(each.high, each.limit) for each in found), 1.04))
        shown = [keys[versions.index(v)] for v in dict.fromkeys(each.version for each in found)]
        limit = Key(
            _ALARM,
            "\N{BOX DRAWINGS HEAVY DOUBLE DASH HORIZONTAL}",
            "limit; the band is a 90% interval",
        )
        yield Chart(f"How often {name}", as_svg(axes), [*shown, limit])


def _time_axes(title: str, span: tuple[int, int]) -> Axes:
    axes, ticks = new_axes("time, UTC", title), AutoDateLocator(minticks=2, maxticks=6)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(ticks)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(ticks))  # type: ignore[no-untyped-call]
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlim(span[0] / _DAY, span[1] / _DAY)
    return axes


def _mark_alarm(axes: Axes, at: float) -> None:
    axes.axvline(at, color=_ALARM, linewidth=1)
    axes.plot(at, 1, "v", color=_ALARM, transform=axes.get_xaxis_transform(), clip_on=False)


def _history(summary: StreamSummary, subject: SubjectHistory) -> Chart:
    axes, legend, highest = new_axes("row", "share"), [], 0.0
    for at, event in enumerate(subject.events):
        colour, stretches = colour_at(at), len(event.trials)
        points = int(np.clip(sum(event.trials) // _TRIALS_A_POINT, 1, _MOST_POINTS))
        starts = np.arange(0, stretches, -(-stretches // points))
        if len(starts) > 1 and 2 * (stretches - starts[-1]) < starts[1]:
            starts = starts[:-1]  # a short last step would be mostly noise
        hits, trials = (np.add.reduceat(counts, starts) for counts in (event.hits, event.trials))
        shares = np.divide(hits, trials, out=np.full(len(starts), np.nan), where=trials > 0)
        edges = np.append(starts * summary.stretch_rows, summary.rows)
        axes.stairs(shares, edges, baseline=None, color=colour, linewidth=1.4)
        axes.axhline(event.expected, color=colour, linewidth=0.8, linestyle="--")
        highest = max(highest, event.expected, *shares[trials > 0])
        legend.append(Key(colour, DOT, event.name))
    alarms = [alarm for alarm in summary.alarms if alarm.what == subject.what]
    for alarm in alarms:
        axes.axvspan(alarm.since, alarm.until, color=_ALARM, alpha=0.08, linewidth=0)
        _mark_alarm(axes, alarm.row)
    legend += [_ALARM_KEY] if alarms else []
    top_share = 1.1 * highest or 0.01
    axes.set(xlim=(0, summary.rows), ylim=(-0.02 * top_share, min(top_share, 1.04)))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return Chart(subject.title, as_svg(axes), legend)
