import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command
from edgeuq.cli.like_score import OF_DEVICES, OF_RECORDS, options_of_score, sensitivity
from edgeuq.cli.terminal import printable

_ALARM_STATUS = 3


@click.command(cls=Command, params=options_of_score(*OF_DEVICES, *OF_RECORDS))
@click.argument("results", required=False, type=options.PATH)
@click.option(
    "--label-column",
    metavar="NAME",
    help="The field that holds the true label of a random sample, to test the promises too.",
)
@sensitivity
@click.option("--state", type=options.PATH, help="Carry on from this file, and keep it up to date.")
@click.option("-o", "--output", type=options.PATH, help="Write a summary, for `edgeuq report`.")
@click.option("--encoding", default="utf-8", show_default=True, help="Of the results.")
def monitor(results: Path | None, encoding: str, **arguments: Any) -> None:
    """Raise an alarm when results stop resembling those of the calibration rows.

    RESULTS is the JSON Lines or CSV that `score` wrote; without it, they come from standard
    input. Give any options that `score` was given. The exit status is 3 after an alarm.
    """
    from edgeuq.monitor import Monitor

    watching = Monitor(**arguments)
    before, alarms = watching.summary(), 0
    for alarm in watching.follow(None if results == Path("-") else results, encoding=encoding):
        alarms += 1
        if sys.stdout.isatty():
            click.echo(printable(f"Alarm at row {alarm.row:,}. {alarm.message}"))
        else:
            click.echo(json.dumps(dataclasses.asdict(alarm)))
    now = watching.summary()
    rows, errors, labelled = (
        getattr(now, name) - getattr(before, name) for name in ("rows", "errors", "labelled")
    )
    facts = [f"{_counted(rows, 'new result' if before.rows else 'result')}"]
    facts += [f"{errors:,} with an error"] if errors else []
    facts += [f"{labelled:,} with a label"] if arguments["label_column"] else []
    facts += [f"{now.rows:,} in all"] if before.rows else []
    click.echo(f"{_counted(alarms, 'alarm').capitalize()} in {', '.join(facts)}.", err=True)
    if alarms:
        click.get_current_context().exit(_ALARM_STATUS)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count > 1)}" if count else f"no {noun}"
