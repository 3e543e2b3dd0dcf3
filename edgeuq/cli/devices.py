import click

from edgeuq.cli.command import Command
from edgeuq.cli.terminal import print_table


@click.command(cls=Command)
def devices() -> None:
    """Try each device, and say how to get the ones that do not work."""
    import edgeuq

    rows = [(each.name, each.problem or f"works ({each.provider})") for each in edgeuq.devices()]
    print_table(rows, ("device", "status"))
