from contextlib import suppress
from typing import Any

import click

from edgeuq.cli.command import Command
from edgeuq.cli.like_score import OF_RECORDS, options_of_score, sensitivity
from edgeuq.cli.terminal import printable
from edgeuq.limits import HOST, PORT


@click.command(cls=Command, params=options_of_score())
@click.option("--host", default=HOST, show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=PORT,
    show_default=True,
    help="0 takes any free one.",
)
@click.option("--no-auth", is_flag=True, help="Listen beyond this machine without $EDGEUQ_API_KEY.")
@click.option(
    "--allow-host",
    multiple=True,
    metavar="NAME",
    help="A proxy or a web page that may use it without a token.",
)
@sensitivity
def serve(**arguments: Any) -> None:
    """Answer other programs over HTTP, with the results that `score` gives.

    POST {"inputs": [...]}, or a picture's or a clip's bytes, to /predict. KServe and Triton
    clients work too. With $EDGEUQ_API_KEY set, requests must send it as a Bearer token.
    """
    from edgeuq.serve import serve as listen
    from edgeuq.tables import ReadOptions

    reading = ReadOptions(**{name: arguments.pop(name) for name in OF_RECORDS})
    with suppress(KeyboardInterrupt):  # SIGTERM too. Being told to stop is how a server ends well.
        listen(reading=reading, on_message=_say, **arguments)


def _say(message: str) -> None:
    click.echo(printable(message), err=True)
