from pathlib import Path
from typing import Any

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command
from edgeuq.cli.options import stores_a_fit
from edgeuq.cli.terminal import print_table, progress


@click.command(cls=Command)
@click.argument("data", type=options.PATH)
@click.option(
    "--calibrator",
    type=click.Choice(["auto", "temperature", "bias"]),
    default="auto",
    show_default=True,
    help="auto takes a temperature, unless a richer curve cross-validates clearly better. For a "
    "multi-label model it takes a scale for each label. bias also moves each label, as a model "
    "trained with class weights needs, and may change predictions.",
)
@click.option(
    "--sets",
    type=click.Choice(["lac", "aps"]),
    default="lac",
    show_default=True,
    help="lac gives the smallest sets. aps gives sets that are never empty.",
)
@click.option("--per-class", is_flag=True, help="Make --coverage hold for each class.")
@options.sampling(many=True)
@options.early_exit
@stores_a_fit
def calibrate(data: Path, **arguments: Any) -> None:
    """Calibrate probabilities or std, and enable --coverage, --max-error and --max-miss.

    DATA holds labelled rows that the model was not trained on, like those that it will score.
    """
    from edgeuq import calibration

    with progress() as show:
        fits = calibration.calibrate(data, on_progress=show, **arguments)
    figures = list(fits[0].before)
    print_table(
        [
            [fit.method, fit.calibrator, str(fit.k)]
            + [
                f"{fit.before[name]:.3f} -> {fit.after[name]:.3f}".replace("nan", "none")
                for name in figures
            ]
            for fit in fits
        ],
        ["method", "calibrator", "K", *figures],
        text_columns=2,
    )
    click.echo(
        f"\n{fits[0].tuning_rows:,} rows tuned the calibrators. The other "
        f"{fits[0].threshold_rows:,} set the thresholds and gave these figures."
    )
    shares = {fit.method: fit.novelty_share for fit in fits if fit.novelty_share is not None}
    if shares:
        chosen = ", ".join(f"{share:g} for {method}" for method, share in shares.items())
        click.echo(f"Novelty's share of hybrid is {chosen}.")
