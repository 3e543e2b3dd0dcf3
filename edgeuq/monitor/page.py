"""A stream's summary as a page that opens offline, with its alarms marked."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from edgeuq.atomic import refuse_to_overwrite
from edgeuq.errors import EdgeuqError, needs_extra
from edgeuq.monitor.state import SUMMARY_FORMAT, StreamSummary, read_document
from edgeuq.monitor.verdicts import rate_text, unknown_text, verdict_text

Given = StreamSummary | str | os.PathLike[str]

_STARTS_AS_OURS = re.compile(rb'"format":\s*"%s' % SUMMARY_FORMAT.encode())


def is_summary(path: Path) -> bool:
    """Whether a monitor wrote it. Whoever reads it then says what is wrong with it."""
    return path.is_file() and bool(_STARTS_AS_OURS.search(path.read_bytes()))


def report(summaries: Given | Sequence[Given], output: str | os.PathLike[str]) -> None:
    """Write summaries, or the files that hold them, as an HTML page with a section for each."""
    given = [summaries] if isinstance(summaries, StreamSummary | str | os.PathLike) else summaries
    if not given:
        raise EdgeuqError("There is no summary to report. Make one with `edgeuq monitor -o`.")
    refuse_to_overwrite(Path(output), *(Path(g) for g in given if not isinstance(g, StreamSummary)))
    named = [("", g) if isinstance(g, StreamSummary) else _read(Path(g)) for g in given]
    with needs_extra("report", "Drawing a report"):
        from edgeuq.bench.page import write_page
        from edgeuq.monitor.charts import history_charts, time_charts

    streams = [(name, e, list(time_charts(e)), list(history_charts(e))) for name, e in named]
    filters: dict[str, Callable[..., str]] = {"count": "{:,}".format, "rate": rate_text}
    filters |= {"verdict": verdict_text, "unknown": unknown_text}
    write_page(Path(output), __package__, "stream.html.jinja", filters, streams=streams)


def _read(path: Path) -> tuple[str, StreamSummary]:
    remedy = "Name what `edgeuq monitor -o` wrote. A bench's results need a report of their own."
    return path.name, read_document(path, StreamSummary, "a monitor's summary", remedy)
