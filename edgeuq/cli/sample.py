from pathlib import Path

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command
from edgeuq.cli.terminal import printable


@click.command(cls=Command)
@click.argument("logs", nargs=-1, required=True, type=options.PATH)
@click.option("-n", type=click.IntRange(1), default=300, show_default=True, help="Rows to draw.")
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    default="to-label.csv",
    show_default=True,
    help="The sheet to write.",
)
@click.option("--seed", type=int, help="Draw the same rows again. Default: a new sample.")
def sample(logs: tuple[Path, ...], n: int, output: Path, seed: int | None) -> None:
    """Draw rows to label from what `--log` wrote, for `monitor --labels` and `calibrate`.

    The rows are drawn at random, and more often where a label says more about a promise.
    """
    from edgeuq import monitor
    from edgeuq.uncertainty.evidence import as_percent

    drawn = monitor.sample(logs, output, n=n, seed=seed)
    lines = [f"Drew {drawn.rows:,} of {drawn.among:,} results of version {drawn.version}."]
    lines += [
        f"If {each.rate:.1%} of {each.name}, as the model expects, the labels will show "
        f"{each.low:.1%} to {each.high:.1%}, against a limit of {as_percent(each.limit)}."
        for each in drawn.forecasts
    ]
    lines += ["Write [] for a row that has no label."] * drawn.lists_labels
    for line in lines:
        click.echo(printable(line))
    click.echo(f"Wrote {output}", err=True)
