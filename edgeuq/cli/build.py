from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command
from edgeuq.cli.export import export
from edgeuq.cli.terminal import print_table, print_text, progress, size_text

if TYPE_CHECKING:
    from edgeuq.building import BuildResult, BuiltVariant

_CHOSEN_HERE = ("precision", "shrink", "seed", "example", "debug")


@click.command(cls=Command, params=export.params[:3])
@click.option(
    "--labelled",
    required=True,
    type=options.PATH,
    metavar="DATA",
    help="Labelled rows that the model never saw, like those that it will score.",
)
@click.option(
    "--train",
    type=options.PATH,
    metavar="DATA",
    help="Its training rows, for shrinking, early exit and novelty. Labels are optional.",
)
@click.option(
    "--like",
    type=options.PATH,
    metavar="BUNDLE",
    help="Repeat this bundle's choices and policy, with no search.",
)
@options.deciding
@options.top_classes
@options.groups
@options.calibrating
@options.sampling(default="the one that it finds best")
@options.device()
@options.reading
def build(sources: tuple[str, ...], output: Path | None, **arguments: Any) -> None:
    """Turn a trained model into the fastest bundle that keeps a promise.

    It tries int8, shrinking, early exit, the methods and the devices here, and keeps the fastest
    that is expected to defer at most 5 points more rows than the original. Give at least one
    limit. SOURCE is as for `edgeuq export`. After an interruption, the same command goes on.
    """
    from edgeuq import building

    with progress(logs_steps=True) as show:
        result = building.build(sources, output, on_progress=show, **arguments)
    _print_result(result)


_TAKEN = {each.name for each in build.params} | {*_CHOSEN_HERE}
build.params[-1:-1] = [each for each in export.params if each.name not in _TAKEN]


def _print_result(result: "BuildResult") -> None:
    from edgeuq.bench.formatting import milliseconds

    def verdict(each: "BuiltVariant") -> str:
        return "chosen" if each.is_chosen else "" if each.is_affordable else "too costly"

    rows = [
        [
            each.name,
            each.method,
            each.device,
            milliseconds(each.milliseconds),
            size_text(each.size),
            f"{each.figure:.3g}" if "RMSE" in each.metric else f"{each.figure:.1%}",
            "refused" if each.deferred is None else f"{each.deferred:.1%}",
            verdict(each),
        ]
        for each in result.variants
    ]
    header = [
        "variant",
        "method",
        "device",
        "ms a row",
        "size",
        result.variants[0].metric,
        "deferred",
        "",
    ]
    print_table(rows, header, text_columns=3)
    print()
    for reason in result.left_out:
        print_text(f"Left out: {reason}", style="dim")
    print_text(result.promise, style="bold")
    if result.deferred:
        print_text(f"Expect it to defer {result.deferred:.1%} of them.")
    print_text(f"Wrote {' and '.join(str(each) for each in (result.path, result.report) if each)}")
