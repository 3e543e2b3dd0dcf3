from pathlib import Path

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command


@click.command(cls=Command)
@click.argument("named", metavar="[BUNDLE]", required=False, type=options.PATH)
@options.bundle()
@click.option("--verify", is_flag=True, help="Also check every file against its checksum.")
def info(named: Path | None, bundle: Path | None, verify: bool) -> None:
    """Describe a bundle: what it is and promises, and its inputs, methods and files."""
    from edgeuq.bundle import open_bundle
    from edgeuq.cli.description import describe

    opened = open_bundle(named or bundle)
    if verify:
        opened.verify()
    describe(opened)
    if verify:
        click.echo(f"\nAll {len(opened.manifest.files)} files match their checksums.")
