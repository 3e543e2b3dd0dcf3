"""Tables and progress bars. Names that come from users stay text: no markup, no escapes."""

import functools
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_WIDEST_TEXT = 100


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    # In a pipe there is no width to keep to, and wrapped lines defeat grep.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 240
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def print_text(text: str, indent: str = "", style: str | None = None) -> None:
    width = min(shutil.get_terminal_size().columns, _WIDEST_TEXT)
    for line in textwrap.wrap(printable(text), width - len(indent), break_on_hyphens=False):
        console().print(indent + line, style=style)


def print_table(
    rows: Iterable[Sequence[str]],
    header: Sequence[str] | None = None,
    *,
    title: str | None = None,
    text_columns: int | None = None,
) -> None:
    """Columns after the first `text_columns` are numbers, and align right."""
    from rich import box
    from rich.table import Table

    body = [[printable(cell) for cell in row] for row in rows]
    table = Table(
        box=box.SIMPLE_HEAD if header else None,
        show_header=header is not None,
        show_edge=False,
        pad_edge=False,
        collapse_padding=header is not None,
    )
    for position, name in enumerate(header or [""] * len(body[0])):
        aligns_left = text_columns is None or position < text_columns
        table.add_column(name, justify="left" if aligns_left else "right", overflow="fold")
    for row in body:
        table.add_row(*row)
    output = console()
    if title:
        output.print(printable(title), style="bold")
    with output.capture() as captured:
        output.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "bytes" or size >= 100 else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.2f} GB"


@contextmanager
def progress(
    enabled: bool = True, logs_steps: bool = False
) -> Iterator[Callable[[str, float | None], None]]:
    """Give a function that shows a step and the share of it that is done, on a terminal.

    Elsewhere it shows nothing, or with `logs_steps` a line for each step.
    """
    if not enabled or not sys.stderr.isatty():
        log = functools.lru_cache(1)(
            lambda step: print(printable(step), file=sys.stderr, flush=True)
        )
        yield lambda step, fraction: log(step) if logs_steps and step else None
        return
    from rich.progress import (
        BarColumn,
        Progress,
        TaskProgressColumn,
        TextColumn,
        TimeElapsedColumn,
    )

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task("", total=None, visible=False)

        def show(step: str, fraction: float | None) -> None:
            """An empty step hides the bar, so that results can be printed in its place."""
            bar.tasks[0].total = None if fraction is None else 1
            bar.update(task, description=step, completed=fraction or 0, visible=bool(step))
            if not step:
                bar.refresh()

        yield show
