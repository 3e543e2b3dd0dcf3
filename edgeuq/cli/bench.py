from pathlib import Path
from typing import Any

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command
from edgeuq.cli.terminal import printable, progress


@click.command(cls=Command)
@click.argument("data", required=False, type=options.PATH)
@click.option("--ood", type=options.PATH, help="Rows unlike DATA, which a measure should find.")
@click.option("-o", "--output", type=options.PATH, help="Write the results to this JSON file.")
@options.bundle(many=True)
@options.sampling(many=True)
@click.option(
    "--early-exit/--no-early-exit",
    default=None,
    help="Also measure softmax and mc with early exit. Default: where exits are fitted.",
)
@options.limits
@options.no_policy
@options.groups
@options.reading
@options.device(many=True)
def bench(bundle: tuple[Path, ...], output: Path | None, **arguments: Any) -> None:
    """Compare methods in quality and latency, and recommend one.

    DATA holds labelled rows that the model was neither trained nor calibrated on. Without
    labels, or without DATA, only latency is measured. softmax always runs, as the baseline.
    The limits are those of a policy; without any, --max-error is 0.05 and --coverage 0.95.
    """
    from edgeuq.bench import pipeline
    from edgeuq.cli.bench_tables import print_results

    folders = {name: each.folder for name, each in pipeline.open_bundles(bundle).items()}
    with progress() as show:
        results = pipeline.bench(
            bundle=bundle,
            output=output,
            on_progress=lambda step, fraction: show(printable(step), fraction),
            **arguments,
        )
    print_results(results, folders)
    if output:
        click.echo(f"Wrote {output}", err=True)
