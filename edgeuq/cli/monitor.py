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


@click.command(cls=Command, params=options_of_score(*OF_DEVICES, *OF_RECORDS, "log"))
@click.argument("results", nargs=-1, type=options.PATH)
@click.option(
    "--labels",
    multiple=True,
    type=options.PATH,
    help="A filled sheet from `edgeuq sample`, to measure each promise. May repeat.",
)
@click.option("--group-column", metavar="NAME", help="Watch each machine that it names apart.")
@click.option(
    "--label-column",
    metavar="NAME",
    help="The field that holds the true label of a random sample, to test the promises too.",
)
@sensitivity
@click.option("--state", type=options.PATH, help="Carry on from this file, and keep it up to date.")
@click.option("-o", "--output", type=options.PATH, help="Write a summary, for `edgeuq report`.")
@click.option(
    "--encoding",
    default="utf-8",
    show_default=True,
    help="Of the results, or with --labels of the sheets.",
)
def monitor(
    results: tuple[Path, ...], labels: tuple[Path, ...], encoding: str, **arguments: Any
) -> None:
    """Raise an alarm when results stop resembling the calibration's, and measure the promises.

    RESULTS are logs, or the JSON Lines or CSV that `score` wrote; without any, they come from
    standard input. Where they name no policy, give the options that `score` was given. The exit
    status is 3 after an alarm or a broken promise.
    """
    from edgeuq.atomic import refuse_to_overwrite
    from edgeuq.monitor import Monitor
    from edgeuq.monitor.verdicts import rate_text, unknown_text, verdict_text

    results = () if results == (Path("-"),) else results
    refuse_to_overwrite(arguments["output"], *labels)
    watching = Monitor(**arguments)
    before, alarms = watching.summary(), 0
    for alarm in watching.follow(results, encoding="utf-8" if labels else encoding):
        alarms += 1
        _tell(alarm, f"Alarm at row {alarm.row:,}. {alarm.message}")
    measured = watching.measure(results, labels, encoding=encoding) if labels else ()
    if labels:
        watching.save()
    for each in measured:
        whose = f"Version {each.version}: " * (len({own.version for own in measured}) > 1)
        _tell(each, f"{whose}{verdict_text(each)} {rate_text(each)}")
    now = watching.summary()
    if now.unknown_labels != before.unknown_labels:
        click.echo(printable(unknown_text(now.unknown_labels)), err=True)
    rows, errors, others, labelled = (
        getattr(now, name) - getattr(before, name)
        for name in ("rows", "errors", "other_versions", "labelled")
    )
    facts = [f"{_counted(rows, 'new result' if before.rows else 'result')}"]
    facts += [f"{errors:,} with an error"] if errors else []
    facts += [f"{others:,} of another version and not watched"] if others else []
    facts += [f"{labelled:,} with a label"] if arguments["label_column"] else []
    facts += [f"{now.rows:,} in all"] if before.rows else []
    click.echo(f"{_counted(alarms, 'alarm').capitalize()} in {', '.join(facts)}.", err=True)
    if alarms or any(e.verdict == "broken" and e.version == measured[0].version for e in measured):
        click.get_current_context().exit(_ALARM_STATUS)


def _tell(finding: Any, sentence: str) -> None:
    is_for_people = sys.stdout.isatty()
    click.echo(printable(sentence) if is_for_people else json.dumps(dataclasses.asdict(finding)))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count > 1)}" if count else f"no {noun}"
