from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command
from edgeuq.cli.options import stores_a_fit
from edgeuq.cli.terminal import print_table, progress

if TYPE_CHECKING:
    from edgeuq.calibration import CalibratedMethod
    from edgeuq.uncertainty.event_quality import EventFigures


@click.command(cls=Command)
@click.argument("data", type=options.PATH)
@options.deciding
@options.top_classes
@options.no_policy
@options.calibrating
@options.sampling(many=True)
@options.early_exit
@stores_a_fit
def calibrate(data: Path, **arguments: Any) -> None:
    """Calibrate probabilities or std, and store the limits that the rows support.

    DATA holds labelled rows that the model was not trained on, like those that it will score.
    With a limit or --coverage, the options become the bundle's policy, which applies unasked.
    """
    from edgeuq import calibration
    from edgeuq.bundle import open_bundle
    from edgeuq.cli.description import promise_facts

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
    click.echo(f"\n{_worth(fits[0])}")
    _print_events([fit for fit in fits if fit.events])
    shares = {fit.method: fit.novelty_share for fit in fits if fit.novelty_share is not None}
    if shares:
        chosen = ", ".join(f"{share:g} for {method}" for method, share in shares.items())
        click.echo(f"Novelty's share of hybrid is {chosen}.")
    if (stored := open_bundle(arguments["output"] or arguments["bundle"])).manifest.policy:
        print()
        print_table(list(promise_facts(stored)))


def _worth(fit: "CalibratedMethod") -> str:
    if not fit.grouped_by:
        return f"All {fit.threshold_rows:,} rows set the thresholds, and count as independent."
    how = {
        "column": "They lie in",
        "copies": "Some are copies, so they form",
        "neighbours": "Neighbours resemble each other, so they are cut into",
    }[fit.grouped_by]
    advice = "\nIf you know their true groups, name those with --group-column."
    return (
        f"All {fit.threshold_rows:,} rows set the thresholds. {how} {fit.groups:,} groups, which "
        f"are worth {fit.effective_rows:,} independent rows."
    ) + advice * (fit.grouped_by == "neighbours")


def _print_events(fits: "Sequence[CalibratedMethod]") -> None:
    rows = [
        [
            fit.method,
            f"{own.votes} of {own.among} windows, until {own.quiet} are quiet",
            *_event_cells(fit.events),
        ]
        for fit in fits
        if fit.events and (own := fit.smoothing)
    ]
    if rows:
        print()
        print_table(
            rows,
            ["method", "an event takes", "missed", "false alarms an hour", "delay, s"],
            text_columns=2,
        )
        click.echo("Ranges are 95% intervals. Without times, a sample counts as a second.")


def _event_cells(found: "EventFigures") -> list[str]:
    """The events missed, the false alarms an hour and the delay, each with its interval."""
    styles = zip(
        (found.missed, found.false_alarms, found.delay), (".0%", ".1f", ".3g"), strict=True
    )
    return [
        f"{each.value:{style}} ({each.low:{style}} to {each.high:{style}})" if each else "-"
        for each, style in styles
    ]
