import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command
from edgeuq.cli.terminal import progress

if TYPE_CHECKING:
    from edgeuq.tables import ReadOptions

_LEVEL = click.FloatRange(0, 1, min_open=True, max_open=True)


@click.command(cls=Command)
@click.argument("source", metavar="[INPUT]", required=False, type=options.PATH)
@click.option("--text", "texts", multiple=True, help="Score this text, not a file. May repeat.")
@options.bundle()
@options.sampling()
@options.early_exit
@click.option(
    "--measure",
    metavar="NAME",
    help="What fills `uncertainty`: least-confidence (the default), entropy, or another that "
    "`edgeuq info` lists.",
)
@click.option("--raw", is_flag=True, help="Do not apply the stored calibration.")
@click.option(
    "--coverage",
    type=_LEVEL,
    help="Add `set`, or `lower` and `upper`, to hold the truth for this share of rows.",
)
@click.option("--keep-top", is_flag=True, help="Put the predicted class in every `set`.")
@click.option(
    "--max-error",
    type=_LEVEL,
    help="Add `defer`, so that at most this share of the other rows are wrong, such as 0.05.",
)
@click.option("-o", "--output", type=options.PATH, help="Write the results to this file.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "csv", "jsonl"]),
    help="Default: from the file's suffix; else a table on a terminal and jsonl in a pipe.",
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
def score(
    source: Path | None,
    texts: tuple[str, ...],
    bundle: Path | None,
    method: str,
    k: int,
    seed: int,
    dropout_rate: float | None,
    early_exit: bool,
    measure: str | None,
    raw: bool,
    coverage: float | None,
    keep_top: bool,
    max_error: float | None,
    output: Path | None,
    output_format: str | None,
    keep: tuple[str, ...],
    on_error: Literal["stop", "skip"],
    reading: "ReadOptions",
    device: str,
    threads: int | None,
    max_batch_tokens: int | None,
) -> None:
    """Predict each row, with its uncertainty.

    INPUT is a data file or a folder of images. Without it, rows come from standard input, and
    each is answered as it arrives.
    """
    import numpy as np

    from edgeuq.atomic import refuse_to_overwrite
    from edgeuq.bundle import open_bundle
    from edgeuq.runtime.opening import open_engine
    from edgeuq.runtime.request import Request
    from edgeuq.runtime.stream import write_scores
    from edgeuq.tables import Chunk, read_chunks
    from edgeuq.uncertainty.samplers import Sampling

    if texts and (source or keep):
        raise click.UsageError("--text stands in for INPUT, so it takes neither INPUT nor --keep.")
    source = None if source == Path("-") else source
    opened = open_bundle(bundle)
    refuse_to_overwrite(output, source, opened.folder)
    engine = open_engine(opened, device, threads, max_batch_tokens, early_exit)
    request = Request(
        engine,
        Sampling(method, k, seed, dropout_rate),
        measure,
        raw=raw,
        coverage=coverage,
        max_error=max_error,
        keep_top=keep_top,
    )
    if texts and engine.spec.kind != "text":
        raise click.UsageError("This model does not take text. Give it INPUT, not --text.")

    typing = not texts and source is None and sys.stdin.isatty()
    if typing:
        click.echo("Type one row a line, and Ctrl-D to finish.", err=True)
    reading = dataclasses.replace(reading, keep=keep, on_error=on_error)
    typed = [Chunk(np.arange(1, len(texts) + 1), list(texts))]
    with progress(enabled=not typing and not texts) as show:
        scored, skipped = write_scores(
            request,
            typed if texts else read_chunks(source, engine.spec, reading),
            output,
            output_format,
            skip_bad_rows=on_error == "skip",
            on_progress=lambda rows, fraction: show(f"{rows:,} rows", fraction),
            before_writing=lambda: show("", None) if not output and sys.stdout.isatty() else None,
        )
    if skipped:
        click.echo(f"Warning: {skipped:,} rows were skipped; their `error` says why.", err=True)
    if output:
        click.echo(f"Wrote {scored + skipped:,} rows to {output}", err=True)
