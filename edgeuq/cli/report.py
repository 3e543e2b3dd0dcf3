from pathlib import Path

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command


@click.command(cls=Command)
@click.argument("results", nargs=-1, required=True, type=options.PATH)
@click.option("-o", "--output", required=True, type=options.PATH, help="The HTML file to write.")
def report(results: tuple[Path, ...], output: Path) -> None:
    """Draw bench results as one page that opens offline.

    RESULTS are files that `edgeuq bench -o` wrote, on any devices or machines.
    """
    from edgeuq import bench

    bench.report(results, output)
    click.echo(f"Wrote {output}", err=True)
