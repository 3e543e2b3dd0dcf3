"""Each subject's history as a chart: its events' shares along the stream, with its alarms."""

from collections.abc import Iterator

import numpy as np
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from edgeuq.bench.charts import DOT, Chart, Key, as_svg, colour_at, new_axes
from edgeuq.monitor.state import StreamSummary, SubjectHistory

_ALARM = "#b42318"
_MOST_POINTS = 32
_TRIALS_A_POINT = 50  # with fewer, a line shows mostly noise


def history_charts(summary: StreamSummary) -> Iterator[Chart]:
    for subject in summary.subjects:
        if any(sum(event.trials) > 0 for event in subject.events):
            yield _history(summary, subject)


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
        axes.axvline(alarm.row, color=_ALARM, linewidth=1)
        top = axes.get_xaxis_transform()
        axes.plot(alarm.row, 1, "v", color=_ALARM, transform=top, clip_on=False)
    legend += [Key(_ALARM, "\N{BLACK DOWN-POINTING TRIANGLE}", "alarm")] if alarms else []
    top_share = 1.1 * highest or 0.01
    axes.set(xlim=(0, summary.rows), ylim=(-0.02 * top_share, min(top_share, 1.04)))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return Chart(subject.title, as_svg(axes), legend)
