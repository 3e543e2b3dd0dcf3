"""What `bench` prints."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from edgeuq.bench import tables
from edgeuq.bench.advice import Action, action, next_steps, pick
from edgeuq.bench.formatting import EQUALS, data_text, machine_text, remarks
from edgeuq.bench.replacement import replacement_text
from edgeuq.bench.results import Results
from edgeuq.bench.tables import Cell, FigureTable, Row
from edgeuq.cli.terminal import print_text, printable

_WIDEST_NAMES = 76
# Their intervals are left to the results file and the report, so that a table fits 80 columns.
_BARE_COLUMNS = ("macro-F1", "Brier", "FPR95")


def print_results(results: Results, folders: Mapping[str, Path]) -> None:
    """`folders` locates each bundle, so that a recommended command can be pasted."""
    runs = {f"{run.bundle} on {run.device}": run for run in results.runs}
    judged, settings = tables.distinct_in_quality(runs), results.settings
    providers = ", ".join(dict.fromkeys(run.provider for run in results.runs))
    paths = {name: str(_as_typed(folder)) for name, folder in folders.items()}
    if results.replacement:
        for line in replacement_text(results.replacement):
            print_text(line)
        print()
    _print_action(action(results, paths))
    print_text(f"Data: {data_text(results)}")
    print_text(f"Machine: {machine_text(results.machine)}; {providers}")
    for remark in remarks(results):
        print_text(remark)
    print_text("A figure's 95% interval lies within its ± range.")
    for table in (
        tables.task_table(judged, "predictions", settings),
        tables.measure_table(judged),
        tables.holdout_table(judged),
        tables.deferral_table(judged, settings, [pick(results)]),
        tables.event_table(judged),
        tables.task_table(judged, "sets", settings),
        tables.task_table(judged, "intervals", settings),
        tables.latency_table(runs),
        tables.exit_table(runs),
        tables.cost_table(runs),
    ):
        if table:
            _print_figures(table)

    for position, step in enumerate(next_steps(results)):
        if not position:
            print()
        print_text(step)


def _as_typed(folder: Path) -> Path:
    return folder.relative_to(Path.cwd()) if Path.cwd() in folder.parents else folder


def _print_action(to_do: Action) -> None:
    print_text("What to do", style="bold")
    for fact in to_do.facts:
        print_text(f"{fact.title}: {fact.verdict}")
        print_text(fact.note, "  ", style="dim")
    print_text(to_do.caution, style="yellow")
    _print_command(to_do.command)
    print()


def _print_command(command: str) -> None:
    print(f"    {printable(command)}")  # never wrapped


def _print_figures(table: FigureTable) -> None:
    """Headings run across the columns, which a table of rich's cannot do."""
    groups = {
        heading: [line for row in rows for line in _lines(row, table.header)]
        for heading, rows in table.groups.items()
    }
    lines = [table.header, *(line for each in groups.values() for line in each if line[1:])]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def laid_out(cells: list[str]) -> str:
        figures = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=False))
        return printable("  ".join([cells[0].ljust(widths[0]), *figures])).rstrip()

    _print_title(table.title)
    print_text(table.note, style="dim")
    print(laid_out(list(table.header)))
    for heading, each in groups.items():
        print(printable(heading), *map(laid_out, each), sep="\n")


def _lines(row: Row, header: Sequence[str]) -> Iterator[list[str]]:
    """The other names of a shared row go under its first, where they cannot widen the table."""
    name, equals, others = str(row[0]).partition(EQUALS)
    yield [f"  {name}", *(_text(*pair) for pair in zip(row[1:], header[1:], strict=True))]
    for line in textwrap.wrap((equals + others).strip(), _WIDEST_NAMES, break_on_hyphens=False):
        yield [f"    {line}"]


def _text(cell: Cell, column: str) -> str:
    if isinstance(cell, str):
        return cell
    return cell.value if column in _BARE_COLUMNS else f"{cell.value}±{cell.radius}"


def _print_title(title: str) -> None:
    print()
    print_text(title, style="bold")
