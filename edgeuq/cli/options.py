"""Options that mean the same in every command that has them."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from edgeuq.limits import MAX_SAMPLES

Callback = Callable[..., Any]
Decorator = Callable[[Callback], Callback]

PATH = click.Path(path_type=Path)
SHARE = click.FloatRange(0, 1, min_open=True, max_open=True)


def stacked(*decorators: Decorator) -> Decorator:
    return lambda callback: functools.reduce(lambda f, d: d(f), reversed(decorators), callback)


def _repeatable(flags: list[str], many: bool, text: str, **settings: Any) -> Decorator:
    if many:
        default = settings.pop("default", None)
        settings |= {"multiple": True, "default": () if default is None else (default,)}
        text += " May repeat."
    return click.option(*flags, help=text, **settings)


def bundle(many: bool = False) -> Decorator:
    text = "The bundle. Default: $EDGEUQ_BUNDLE, else the one *.edgeuq in this folder."
    return _repeatable(["-b", "--bundle"], many, text, type=PATH)


def device(many: bool = False) -> Decorator:
    text = "auto, cpu, cuda, cuda:N, or another that `edgeuq devices` lists."
    text += " Default: every one that works." if many else " Default: auto."
    return stacked(
        _repeatable(["--device"], many, text, default=None if many else "auto"),
        click.option(
            "--threads",
            type=click.IntRange(1, 4096),
            help="CPU threads. Default: one per usable core.",
        ),
        click.option(
            "--max-batch-tokens",
            type=click.IntRange(1),
            help="Bounds a batch, and so memory. Default: 512 on a CPU, 16384 on a GPU.",
        ),
    )


def sampling(many: bool = False, default: str = "softmax") -> Decorator:
    methods = "softmax (also spelled plain), mc, or another that `edgeuq info` lists."
    return stacked(
        _repeatable(
            ["--method"], many, f"{methods} Default: {'all of them' if many else default}."
        ),
        _repeatable(
            ["--k"],
            many,
            "The number of samples. Default: 20.",
            type=click.IntRange(1, MAX_SAMPLES),
        ),
        click.option("--seed", type=int, help="Chooses the K samples. Default: 0."),
        click.option(
            "--dropout-rate", type=SHARE, help="Sample at this rate, not at the trained one."
        ),
    )


def _miss_limits(
    context: click.Context, parameter: click.Parameter, given: tuple[str, ...]
) -> dict[str, float] | None:
    limits = {}
    for each in given:
        label, _, limit = each.rpartition("=")
        if not label:
            raise click.BadParameter(f"{each!r} needs a label and its limit, as in fault=0.05.")
        if label in limits:
            raise click.BadParameter(f"It names {label} twice. Drop one.")
        limits[label] = SHARE(limit, parameter, context)
    return limits or None


def _width_limits(
    context: click.Context, parameter: click.Parameter, given: tuple[str, ...]
) -> float | dict[str, float] | None:
    named = {
        name: click.FLOAT(width, parameter, context)
        for name, _, width in (each.rpartition("=") for each in given)
    }
    if len(named) < len(given) or ("" in named and len(named) > 1):
        raise click.BadParameter("Give one width, or one for each target, as in heat=8.")
    return named.get("", named or None)


limits = stacked(
    click.option(
        "--coverage",
        type=SHARE,
        help="Add `set`, or `lower` and `upper`, to hold the truth for this share of rows.",
    ),
    click.option(
        "--max-error",
        type=SHARE,
        help="Add `defer`, so that at most this share of the other rows are wrong, such as 0.05.",
    ),
    click.option(
        "--max-miss",
        metavar="LABEL=SHARE",
        multiple=True,
        callback=_miss_limits,
        help="Defer enough that at most this share of the label's rows are accepted without it, "
        "such as fault=0.05. May repeat.",
    ),
    click.option(
        "--max-novelty",
        type=SHARE,
        help="Defer rows that are stranger than this share of familiar ones, such as 0.99.",
    ),
    click.option(
        "--max-width",
        metavar="[TARGET=]WIDTH",
        multiple=True,
        callback=_width_limits,
        help="Defer rows whose interval is wider, so that --coverage holds among the others. "
        "May repeat, with a target's name.",
    ),
)

deciding = stacked(
    limits,
    click.option(
        "--keep-top", is_flag=True, default=None, help="Put the predicted class in every `set`."
    ),
    click.option(
        "--measure",
        metavar="NAME",
        help="What fills `uncertainty`: least-confidence (the default), entropy, or another that "
        "`edgeuq info` lists.",
    ),
)

raw = click.option(
    "--raw", is_flag=True, help="Do not apply the stored calibration, nor the limits that need it."
)

no_policy = click.option(
    "--no-policy",
    "policy",
    flag_value=False,
    default=True,
    help="Drop the options that the bundle stores, which otherwise replace the defaults.",
)

calibrating = stacked(
    click.option(
        "--calibrator",
        type=click.Choice(["auto", "temperature", "bias"]),
        help="auto, the default, takes the simplest that cross-validates well: none, a "
        "temperature, a curve or biases. It never changes a prediction. bias always moves each "
        "label, and predictions too.",
    ),
    click.option(
        "--sets",
        type=click.Choice(["lac", "aps"]),
        help="lac, the default, gives the smallest sets. aps gives sets that are never empty.",
    ),
    click.option(
        "--per-class", is_flag=True, default=None, help="Make --coverage hold for each class."
    ),
)

top_classes = click.option(
    "--top-classes",
    type=click.IntRange(1),
    metavar="N",
    help="Write only the N likeliest `probabilities`, in JSON Lines.",
)


def early_exit(callback: Callback) -> Callback:
    text = "Let easy rows skip the encoder, or its later blocks. This needs `edgeuq fit exits`."
    return click.option("--early-exit/--no-early-exit", default=None, help=text)(callback)


def reading(callback: Callback) -> Callback:
    """The options for a data file. The command receives them as one `reading: ReadOptions`."""
    names: tuple[str, ...] = (
        "text_column",
        "pair_column",
        "label_column",
        "header",
        "encoding",
        "input_format",
    )
    names += ("hop", "time_column")

    @functools.wraps(callback)
    def gathered(**arguments: Any) -> Any:
        from edgeuq.tables import ReadOptions

        options = ReadOptions(**{name: arguments.pop(name) for name in names})
        return callback(reading=options, **arguments)

    return stacked(
        click.option("--text-column", metavar="NAME", help="The column that holds the text."),
        click.option("--pair-column", metavar="NAME", help="The second text of a pair."),
        click.option("--label-column", metavar="NAME", help="The column that holds the label."),
        click.option("--time-column", metavar="NAME", help="The column of a recording's times."),
        click.option(
            "--hop",
            type=click.FloatRange(0, min_open=True),
            help="Cut a recording into windows this far apart: in samples, or for sound in "
            "seconds. Default: a quarter of the window, for a model that names its channels.",
        ),
        click.option(
            "--no-header", "header", flag_value=False, default=True, help="The first line is data."
        ),
        click.option("--encoding", default="utf-8", show_default=True, help="Of the data file."),
        click.option(
            "--input-format",
            metavar="FORMAT",
            help="text, csv, tsv, jsonl, json, parquet, xlsx or npy. Default: by the suffix.",
        ),
    )(gathered)


groups = click.option(
    "--group-column",
    "groups",
    metavar="NAME",
    help="The column that says which rows come from one recording, patient or machine.",
)


stores_a_fit = stacked(
    bundle(),
    click.option("-o", "--output", type=PATH, help="Write a new bundle, and leave this one."),
    click.option(
        "--force",
        is_flag=True,
        help="Let -o replace an existing bundle, or a doubtful calibration a working one.",
    ),
    groups,
    reading,
    device(),
)
