from pathlib import Path
from typing import Any

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command
from edgeuq.cli.fit_heads import HEAD_COMMANDS
from edgeuq.cli.options import stores_a_fit
from edgeuq.cli.terminal import print_table, progress


@click.group(commands=HEAD_COMMANDS)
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


@fit.command(cls=Command)
@click.argument("data", type=options.PATH)
@click.option(
    "--holdout",
    type=options.PATH,
    help="Set the threshold on these rows, which must be new to the model. "
    "Default: a part of DATA.",
)
@click.option(
    "--agreement",
    type=options.SHARE,
    default=0.98,
    show_default=True,
    help="The share of answers that must be the full model's, with 90% confidence.",
)
@stores_a_fit
def exits(data: Path, **arguments: Any) -> None:
    """Let easy rows skip the later blocks, with --early-exit.

    DATA holds rows like those that the model will score, and needs no labels. The held-out rows
    must be new to the model: it finds its own training rows too easy, and a threshold that is set
    on them gives less agreement than you ask for.
    """
    from edgeuq.fit import fit_exits

    with progress() as show:
        fitted = fit_exits(data, on_progress=show, **arguments)
    held_out = f"{fitted.held_out_agreement:.2%} on {fitted.held_out_rows:,} held-out rows"
    print_table(
        [
            ("trained on", f"{fitted.rows:,} rows"),
            ("agreement", f"at least {100 * fitted.agreement:g}% with 90% confidence; {held_out}"),
            ("expected speed-up", f"{fitted.speed_up:.2f} times; `edgeuq bench` times it"),
        ],
        title="exits",
    )
    click.echo()
    print_table(
        [(str(blocks), f"{share:.1%}") for blocks, share in fitted.leaving.items()],
        ("blocks run", "held-out rows"),
        text_columns=0,
    )
    source = arguments["holdout"] or data
    remedy = "" if arguments["holdout"] else " If it was, fit again with --holdout NEW_ROWS."
    click.echo(f"\nThe agreement holds only if the model was not trained on {source.name}.{remedy}")
