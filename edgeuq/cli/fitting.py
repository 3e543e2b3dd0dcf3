"""The options of every command that stores a fit in a bundle."""

import click

from edgeuq.cli import options


def stores_a_fit(callback: options.Callback) -> options.Callback:
    for decorator in (
        options.device(),
        options.reading,
        click.option("--force", is_flag=True, help="Let -o replace an existing bundle."),
        click.option(
            "-o", "--output", type=options.PATH, help="Write a new bundle, and leave this one."
        ),
        options.bundle(),
    ):
        callback = decorator(callback)
    return callback
