"""For commands that take `score`'s own options, so that a new one reaches them too."""

import click

from edgeuq.cli import options
from edgeuq.cli.score import score
from edgeuq.limits import FALSE_ALARM_EVERY

# Where the rows come from, where the results go, and which machines do the work.
_OF_FILES = "source texts header encoding input_format output output_format engine address workers"
_OF_FILES += " hop time_column events"
OF_RECORDS = ("text_column", "pair_column", "label_column", "keep", "on_error")
OF_DEVICES = ("device", "threads", "max_batch_tokens")


def options_of_score(*without: str) -> list[click.Parameter]:
    left_out = {*_OF_FILES.split(), "debug", *without}
    return [each for each in score.params if each.name not in left_out]


sensitivity = options.stacked(
    click.option(
        "--false-alarm-every",
        metavar="ROWS",
        type=click.IntRange(2),
        default=FALSE_ALARM_EVERY,
        show_default=True,
        help="While nothing changes, false alarms lie at least this far apart, on average.",
    ),
    click.option(
        "--every",
        metavar="N",
        type=click.IntRange(1),
        default=1,
        help="Watch only every Nth row, to save time or where hundreds in a row are alike.",
    ),
)
