from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command
from edgeuq.cli.fit_heads import HEAD_COMMANDS
from edgeuq.cli.options import stores_a_fit
from edgeuq.cli.terminal import print_table, progress

if TYPE_CHECKING:
    from edgeuq.fit import FittedExits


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
    """Add the novelty and hybrid measures, and enable score's --max-novelty.

    TRAIN holds rows like those that the model knows, such as its training rows. Without labels,
    the model's own predictions serve.
    """
    from edgeuq.fit import fit_novelty

    with progress() as show:
        fitted = fit_novelty(data, on_progress=show, **arguments)
    source = "" if fitted.labelled or fitted.classes == 1 else ", as the model predicts them"
    views = ", ".join(f"{view} ({width:,})" for view, width in fitted.views.items())
    print_table(
        [
            ("fitted on", f"{fitted.rows:,} rows"),
            ("classes", f"{fitted.classes:,}{source}"),
            ("views", views or "none, so the table's own columns serve"),
            ("raw input", f"{fitted.statistics:,} statistics"),
            ("ranked among", f"{fitted.held_out_rows:,} held-out rows"),
            *[("exits", f"{fitted.exits}, each with a fit of its own")] * bool(fitted.exits),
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
    """Let easy rows skip the encoder, or its later blocks, with --early-exit.

    DATA holds rows like those that the model will score, and needs no labels. The held-out rows
    must be new to the model: it finds its own training rows too easy, and a threshold that is set
    on them gives less agreement than you ask for. If they have labels, the table of agreements
    also shows what each costs in uncertainty.
    """
    from edgeuq.fit import fit_exits

    with progress() as show:
        fitted = fit_exits(data, on_progress=show, **arguments)
    copies = f" and {fitted.altered_rows:,} altered copies" if fitted.altered_rows else ""
    held_out = f"{fitted.held_out_agreement:.2%} on {fitted.held_out_rows:,} held-out rows"
    print_table(
        [
            ("trained on", f"{fitted.rows:,} rows{copies}"),
            ("agreement", f"at least {100 * fitted.agreement:g}% with 90% confidence; {held_out}"),
            ("expected speed-up", f"{fitted.speed_up:.2f} times for one row, as timed here"),
        ],
        title="exits",
    )
    _print_exits(fitted)
    _print_trades(fitted)
    source = arguments["holdout"] or data
    remedy = "" if arguments["holdout"] else " If it was, fit again with --holdout NEW_ROWS."
    click.echo(f"\nThe agreement holds only if the model was not trained on {source.name}.{remedy}")


def _print_exits(fitted: "FittedExits") -> None:
    from edgeuq.bench.formatting import exit_title

    shares = {depth: f"{share:.1%}" for depth, share in fitted.leaving.items()}
    shares |= dict.fromkeys(fitted.dropped, "dropped")
    click.echo()
    print_table(
        [(exit_title(depth, max(shares)), str(depth), shares[depth]) for depth in sorted(shares)],
        ("answered by", "exit", "held-out rows"),
        text_columns=1,
    )
    if fitted.dropped:
        click.echo("A dropped exit would cost more time than it saves, or slow the hard rows.")


def _print_trades(fitted: "FittedExits") -> None:
    is_labelled = fitted.trades[0].ece is not None
    header = ["--agreement", "held-out", "speed-up", "p95"]
    rows = []
    for trade in fitted.trades:
        name = "full model" if trade.agreement is None else f"{trade.agreement:g}"
        row = [name + " (stored)" * (trade.agreement == fitted.agreement)]
        row += [
            f"{trade.held_out_agreement:.2%}",
            f"{trade.speed_up:.2f}",
            f"{trade.p95_ratio:.2f}",
        ]
        if is_labelled:
            auroc = "-" if trade.error_auroc is None else f"{trade.error_auroc:.3f}"
            row += [auroc, f"{trade.ece:.3f}", f"{trade.accepted:.0%}"]
        rows.append(row)
    click.echo()
    print_table(rows, header + ["error AUROC", "ECE", "accepted"] * is_labelled, text_columns=1)
    click.echo("p95 is the time of the slow rows, as a multiple of that without exits.")
    click.echo(
        "ECE and accepted, at --max-error 0.05, come from calibrating on halves of these rows."
        if is_labelled
        else "With the model's labels on the held-out rows, this also shows what uncertainty loses."
    )
