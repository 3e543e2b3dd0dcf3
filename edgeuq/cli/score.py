import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command
from edgeuq.cli.terminal import progress

if TYPE_CHECKING:
    from edgeuq.tables import ReadOptions


@click.command(cls=Command)
@click.argument("source", metavar="[INPUT]", required=False, type=options.PATH)
@click.option("--text", "texts", multiple=True, help="Score this text, not a file. May repeat.")
@options.bundle()
@options.sampling()
@options.early_exit
@options.deciding
@options.raw
@options.no_policy
@options.top_classes
@click.option("--events", is_flag=True, help="Write a recording's events, and not its windows.")
@click.option("-o", "--output", type=options.PATH, help="Write the results to this file.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "csv", "jsonl"]),
    help="Default: from the file's suffix; else a table on a terminal and jsonl in a pipe.",
)
@click.option(
    "--log",
    type=options.PATH,
    help="Also append each result to this file, with an id and the time, for `sample`.",
)
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy a column. May repeat.")
@click.option(
    "--on-error",
    type=click.Choice(["stop", "skip"]),
    default="stop",
    show_default=True,
    help="skip writes an `error` result for a bad row, and goes on.",
)
@options.reading
@options.device()
@click.option(
    "--engine",
    type=click.Choice(["local", "ray"]),
    default="local",
    show_default=True,
    help="ray spreads the rows over worker processes, on this machine or on a cluster.",
)
@click.option(
    "--address",
    metavar="HOST:PORT",
    help="The Ray cluster, or auto for the one that runs here. Default: start one for this job.",
)
@click.option(
    "--workers",
    type=click.IntRange(1),
    help="At most this many Ray workers, of --threads cores each (1). Default: as many as fit.",
)
def score(
    source: Path | None,
    keep: tuple[str, ...],
    on_error: Literal["stop", "skip"],
    reading: "ReadOptions",
    **arguments: Any,
) -> None:
    """Predict each row, with its uncertainty.

    INPUT is a data file or a folder of images or clips. Without it, rows come from standard
    input, and each is answered as it arrives.
    """
    from edgeuq import scoring

    texts, output = arguments["texts"], arguments["output"]
    if texts and (source or keep):
        raise click.UsageError("--text stands in for INPUT, so it takes neither INPUT nor --keep.")
    if arguments["engine"] != "ray" and {arguments["address"], arguments["workers"]} != {None}:
        raise click.UsageError("--address and --workers are for Ray. Add --engine ray.")
    source = None if source == Path("-") else source
    typing = not texts and source is None and sys.stdin is not None and sys.stdin.isatty()
    with progress(enabled=not typing and not texts) as show:
        counts = scoring.score(
            source,
            reading=dataclasses.replace(reading, keep=keep, on_error=on_error),
            on_progress=_prompt if typing else show,
            **arguments,
        )
    if skipped := counts.skipped:
        click.echo(f"Warning: {skipped:,} rows were skipped; their `error` says why.", err=True)
    if output:
        click.echo(f"Wrote {counts.scored + skipped:,} rows to {output}", err=True)


def _prompt(step: str, fraction: float | None) -> None:
    from edgeuq.scoring.pipeline import READING

    if step == READING:
        click.echo("Type one row a line, and Ctrl-D to finish.", err=True)
