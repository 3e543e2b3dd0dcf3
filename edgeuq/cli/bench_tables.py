"""What `bench` prints."""

import shutil
import textwrap
from collections.abc import Mapping
from pathlib import Path

from edgeuq.bench.presentation import tables
from edgeuq.bench.presentation.tables import Cell, FigureTable
from edgeuq.bench.presentation.wording import advise, data_text, machine_text, next_steps
from edgeuq.bench.results import Results
from edgeuq.cli.terminal import console, printable

_WIDEST_TEXT = 100
# Their intervals are left to the results file and the report, so that a table fits 80 columns.
_BARE_COLUMNS = ("macro-F1", "Brier", "FPR95")


def print_results(results: Results, folders: Mapping[str, Path]) -> None:
    """`folders` locates each bundle, so that a recommended command can be pasted."""
    runs = {f"{run.bundle} on {run.device}": run for run in results.runs}
    judged, settings = tables.distinct_in_quality(runs), results.settings
    providers = ", ".join(dict.fromkeys(run.provider for run in results.runs))
    _print_text(f"Data: {data_text(results)}")
    _print_text(f"Machine: {machine_text(results.machine)}; {providers}")
    _print_text("A figure's 95% interval lies within its ± range.")
    for table in (
        tables.task_table(judged, "predictions", settings),
        tables.measure_table(judged),
        tables.holdout_table(judged),
        tables.task_table(judged, "decisions", settings),
        tables.task_table(judged, "intervals", settings),
        tables.latency_table(runs),
        tables.cost_table(runs),
    ):
        if table:
            _print_figures(table)

    device = None
    for recommendation in results.recommendations:
        if recommendation.device != device:
            device = recommendation.device
            _print_title(f"Recommendation on {device}")
        folder = folders[recommendation.chosen.bundle]
        path = folder.relative_to(Path.cwd()) if Path.cwd() in folder.parents else folder
        advice = advise(results, recommendation, str(path))
        _print_text(f"{advice.purpose}. {advice.verdict}")
        _print_text(advice.reason, "  ")
        print(f"    {printable(advice.command)}")  # never wrapped
    for position, step in enumerate(next_steps(results)):
        if not position:
            print()
        _print_text(step)


def _print_figures(table: FigureTable) -> None:
    """Headings run across the columns, which a table of rich's cannot do."""
    groups = {
        heading: [
            [f"  {row[0]}", *(_text(*pair) for pair in zip(row[1:], table.header[1:], strict=True))]
            for row in rows
        ]
        for heading, rows in table.groups.items()
    }
    lines = [table.header, *(row for rows in groups.values() for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def laid_out(cells: list[str]) -> str:
        figures = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
        return printable("  ".join([cells[0].ljust(widths[0]), *figures]))

    _print_title(table.title)
    _print_text(table.note, style="dim")
    print(laid_out(list(table.header)))
    for heading, rows in groups.items():
        print(printable(heading), *map(laid_out, rows), sep="\n")


def _text(cell: Cell, column: str) -> str:
    if isinstance(cell, str):
        return cell
    value = tables.figure_text(cell.value)
    radius = tables.figure_text(max(cell.high - cell.value, cell.value - cell.low))
    return value if column in _BARE_COLUMNS else f"{value}±{radius.removeprefix('0')}"


def _print_title(title: str) -> None:
    print()
    _print_text(title, style="bold")


def _print_text(text: str, indent: str = "", style: str | None = None) -> None:
    width = min(shutil.get_terminal_size().columns, _WIDEST_TEXT)
    for line in textwrap.wrap(printable(text), width - len(indent), break_on_hyphens=False):
        console().print(indent + line, style=style)
