"""The report: results from any devices and machines, as one page that opens offline."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

from edgeuq.atomic import atomic_file, refuse_to_overwrite
from edgeuq.bench import formatting, tables
from edgeuq.bench.advice import Action, action, next_steps, pick
from edgeuq.bench.replacement import replacement_text
from edgeuq.bench.results import FilePath, Results, Run, Settings, read_results
from edgeuq.errors import EdgeuqError, needs_extra, warn
from edgeuq.version import VERSION


@dataclass(frozen=True)
class _MarkedResults:
    """One bench's results, and what is added to a device's name to tell them from another's."""

    results: Results
    mark: str

    def runs(self) -> dict[str, Run]:
        return {f"{run.bundle} on {run.device}{self.mark}": run for run in self.results.runs}


def report(results: Results | FilePath | Sequence[Results | FilePath], output: FilePath) -> None:
    """Write results, or results files, as an HTML page. Each data set gets its own section."""
    given = [results] if isinstance(results, Results | str | os.PathLike) else list(results)
    if not given:
        raise EdgeuqError("There are no results to report. Make some with `edgeuq bench -o`.")
    refuse_to_overwrite(Path(output), *(Path(r) for r in given if not isinstance(r, Results)))
    distinct: list[Results] = []
    for each in given:
        if (read := each if isinstance(each, Results) else read_results(each)) not in distinct:
            distinct.append(read)
    by_data = _by_data(distinct)
    if len(by_data) > 1:
        warn(
            f"These results come from {len(by_data)} different sets of rows. Each has its own "
            "section, and figures from different sections cannot be compared."
        )

    with needs_extra("report", "Drawing a report"):
        sections = [_section(sources) for sources in by_data]
    filters = {"machine": formatting.machine_text}
    write_page(Path(output), __package__, "report.html.jinja", filters, sections=sections)


def _by_data(benches: Sequence[Results]) -> list[list[_MarkedResults]]:
    """Benches of the same rows. One without --ood joins any that has the same ordinary rows."""
    ood_of = {each.data.id: each.ood.id for each in benches if each.data and each.ood}
    groups: dict[object, list[_MarkedResults]] = {}
    for number, each in enumerate(benches, 1):
        data = each.data.id if each.data else ""
        key = (data, each.ood.id if each.ood else ood_of.get(data))
        groups.setdefault(key, []).append(
            _MarkedResults(each, f" [{number}]" if benches[1:] else "")
        )
    return list(groups.values())


def _section(sources: Sequence[_MarkedResults]) -> dict[str, Any]:
    from edgeuq.bench import charts
    from edgeuq.bench.task_charts import CHARTS

    benches = [source.results for source in sources]
    runs = {title: run for source in sources for title, run in source.runs().items()}
    judged = tables.distinct_in_quality(runs)
    by_levels: list[tuple[Settings, dict[str, Run]]] = []
    places: dict[Action, list[str]] = {}
    for source in sources:
        place = f"{source.results.machine.processor}{source.mark}"
        places.setdefault(action(source.results), []).append(place)
        levels = replace(source.results.settings, threads=None, max_batch_tokens=None)
        if levels not in (known := [each for each, _ in by_levels]):
            by_levels.append((levels, {}))
        by_levels[[*known, levels].index(levels)][1].update(source.runs())
    picked = list(map(pick, benches))
    at_levels = [(levels, tables.distinct_in_quality(alike)) for levels, alike in by_levels]
    steps = [list(next_steps(each)) for each in benches]
    return {
        "bundles": list(dict.fromkeys(run.bundle for run in runs.values())),
        "data": formatting.data_text(max(benches, key=lambda each: each.ood is not None)),
        "sources": sources,
        "cautions": list(dict.fromkeys(text for b in benches for text in formatting.cautions(b))),
        "remarks": list(dict.fromkeys(text for b in benches for text in formatting.remarks(b))),
        "replacements": [replacement_text(b.replacement) for b in benches if b.replacement][:1],
        "actions": places,
        "promise_charts": list(charts.promise_charts(picked[:1])),
        "steps": [step for step in steps[0] if all(step in others for others in steps)],
        "quality": tables.task_table(judged, "predictions", benches[0].settings, wide=True),
        "prediction_charts": [
            (CHARTS[task].note, list(CHARTS[task].draw(judged)))
            for task in {run.task for run in judged.values()}
        ],
        "risk_coverage": list(charts.risk_coverage_charts(judged)),
        "measures": tables.measure_table(judged),
        "holdout": tables.holdout_table(judged),
        **{
            section: [tables.task_table(each, section, at) for at, each in at_levels]
            for section in ("sets", "intervals")
        },
        "deferral": [tables.deferral_table(each, at, picked) for at, each in at_levels],
        "events": tables.event_table(judged),
        "recordings": list(charts.recording_charts(picked[:1])),
        "labels": tables.label_table(judged),
        "latency": tables.latency_table(runs),
        "exits": tables.exit_table(runs),
        "cost": tables.cost_table(runs),
        "latency_chart": charts.latency_chart(runs),
        "trade_offs": list(charts.trade_off_charts(runs)),
    }


def write_page(
    output: Path, package: str, name: str, filters: Mapping[str, Callable[..., str]], **values: Any
) -> None:
    with needs_extra("report", "Drawing a report"):
        import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= filters
    template = resources.files(package).joinpath(name).read_text("utf-8")
    page = environment.from_string(template).render(version=VERSION, **values)
    with atomic_file(output) as stream:
        stream.write(page.encode(errors="replace"))  # a file's name need not be valid Unicode
