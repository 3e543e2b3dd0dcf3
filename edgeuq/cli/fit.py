from pathlib import Path
from typing import Any

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command
from edgeuq.cli.fit_exits import exits
from edgeuq.cli.fit_heads import HEAD_COMMANDS
from edgeuq.cli.fitting import stores_a_fit
from edgeuq.cli.terminal import print_table, progress


@click.group(commands=[*HEAD_COMMANDS, exits])
def fit() -> None:
    """Fit a new part to a bundle, from a data file."""


@fit.command(cls=Command)
@click.argument("data", metavar="TRAIN", type=options.PATH)
@click.option(
    "--holdout",
    type=options.PATH,
    help="Rank novelty among these rows, best new to the model. Default: a part of TRAIN.",
)
@stores_a_fit
def novelty(data: Path, **arguments: Any) -> None:
    """Add the novelty and hybrid measures.

    TRAIN holds rows like those that the model knows, such as its training rows. Without labels,
    the model's own predictions serve.
    """
    from edgeuq.fit import fit_novelty

    with progress() as show:
        fitted = fit_novelty(data, on_progress=show, **arguments)
    source = "" if fitted.labelled or fitted.classes == 1 else ", as the model predicts them"
    print_table(
        [
            ("fitted on", f"{fitted.rows:,} rows"),
            ("classes", f"{fitted.classes:,}{source}"),
            ("views", ", ".join(f"{view} ({width:,})" for view, width in fitted.views.items())),
            ("ranked among", f"{fitted.held_out_rows:,} held-out rows"),
        ],
        title="novelty",
    )
