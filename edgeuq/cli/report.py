from pathlib import Path

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command


@click.command(cls=Command)
@click.argument("results", nargs=-1, required=True, type=options.PATH)
@click.option("-o", "--output", required=True, type=options.PATH, help="The HTML file to write.")
def report(results: tuple[Path, ...], output: Path) -> None:
    """Draw a bench's results, or a monitor's summary, as one page that opens offline.

    RESULTS are files that `edgeuq bench -o` wrote, or that `edgeuq monitor -o` wrote, on any
    devices or machines.
    """
    from edgeuq import bench, monitor
    from edgeuq.monitor.page import is_summary

    if any(map(is_summary, results)):
        monitor.report(results, output)
    else:
        bench.report(results, output)
    click.echo(f"Wrote {output}", err=True)
