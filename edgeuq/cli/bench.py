from pathlib import Path
from typing import TYPE_CHECKING

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command
from edgeuq.cli.terminal import printable, progress

if TYPE_CHECKING:
    from edgeuq.tables import ReadOptions

_LEVEL = click.FloatRange(0, 1, min_open=True, max_open=True)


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
@click.option(
    "--coverage",
    type=_LEVEL,
    default=0.95,
    show_default=True,
    help="Judge sets or intervals at this level.",
)
@click.option(
    "--max-error", type=_LEVEL, default=0.05, show_default=True, help="Judge deferral at this one."
)
@options.reading
@options.device(many=True)
def bench(
    data: Path | None,
    ood: Path | None,
    output: Path | None,
    bundle: tuple[Path, ...],
    method: tuple[str, ...],
    k: tuple[int, ...],
    seed: int,
    dropout_rate: float | None,
    early_exit: bool | None,
    coverage: float,
    max_error: float,
    reading: "ReadOptions",
    device: tuple[str, ...],
    threads: int | None,
    max_batch_tokens: int | None,
) -> None:
    """Compare methods in quality and latency, and recommend one.

    DATA holds labelled rows that the model was neither trained nor calibrated on. Without
    labels, or without DATA, only latency is measured. softmax always runs, as the baseline.
    """
    from edgeuq.bench import running
    from edgeuq.cli.bench_tables import print_results

    folders = {name: each.folder for name, each in running.open_bundles(bundle).items()}
    with progress() as show:
        results = running.bench(
            data,
            bundle,
            ood=ood,
            output=output,
            device=device,
            method=method,
            k=k,
            seed=seed,
            dropout_rate=dropout_rate,
            early_exit=early_exit,
            coverage=coverage,
            max_error=max_error,
            threads=threads,
            max_batch_tokens=max_batch_tokens,
            reading=reading,
            on_progress=lambda step, fraction: show(printable(step), fraction),
        )
    print_results(results, folders)
    if output:
        click.echo(f"Wrote {output}", err=True)
