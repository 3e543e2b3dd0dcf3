from pathlib import Path
from typing import Any

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command
from edgeuq.cli.terminal import print_table, progress
from edgeuq.errors import needs_extra


@click.command(cls=Command)
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("-o", "--output", type=options.PATH, help="Default: NAME.edgeuq in this folder.")
@click.option("--force", is_flag=True, help="Replace a bundle that is already there.")
@click.option(
    "--sample",
    default="head",
    show_default=True,
    metavar="SITES",
    help="The dropout that mc samples: head, blocks:N, all, or names such as fc1.drop,fc2.drop.",
)
@click.option(
    "--add-dropout",
    type=options.SHARE,
    metavar="RATE",
    help="Give dropout to a model that was trained without it.",
)
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16", "int8"]),
    default="fp32",
    show_default=True,
    help="int8 suits CPUs, and fp16 suits GPUs.",
)
@click.option(
    "--shrink",
    type=click.FloatRange(1, min_open=True),
    metavar="N",
    help="Make a smaller model with about 1/N of the arithmetic, taught on the --example rows.",
)
@click.option(
    "--seed", type=click.IntRange(0), default=0, help="Chooses how --shrink orders and alters rows."
)
@click.option("--code", type=options.PATH, metavar="FILE.py", help="Defines the model's classes.")
@click.option(
    "--model",
    metavar="NAME",
    help="For bare weights: a class, a factory or a hub architecture. For an adapter: its base.",
)
@click.option("--weights", metavar="KEY", help="Which set in a checkpoint, such as model_ema.")
@click.option("--trust-pickle", is_flag=True, help="Let a pickled model run any code as it loads.")
@click.option(
    "--example",
    type=options.PATH,
    metavar="FILE",
    help="Rows that the model takes (.npy, .npz, a data file or a folder), to trace and check it "
    "with. 64 real ones make int8 faster.",
)
@click.option("--tokenizer", metavar="ID_OR_FILE", help="A hub id, folder or tokenizer file.")
@click.option(
    "--preprocess",
    type=options.PATH,
    metavar="FILE.json",
    help="What your code did around the model: columns, scaling, words, a size or a sample rate.",
)
@click.option("--labels", metavar="A,B", help="The classes' names, in the order of the outputs.")
@click.option(
    "--output-kind",
    metavar="KIND",
    help="What the outputs are: logits, probabilities, log-probabilities, value, "
    "gaussian[:variance|log-variance|std], quantiles:Q,Q,... or "
    "dirichlet[:concentration|log-concentration|evidence].",
)
@click.option(
    "--model-output",
    metavar="NAME",
    help="Which of several outputs, by name or position from 0. NAME,NAME joins a mean and spread.",
)
@options.reading
def export(sources: tuple[str, ...], output: Path | None, sample: str, **arguments: Any) -> None:
    """Turn a trained model into a bundle: an ONNX encoder and a dropout head.

    SOURCE is a hub id or folder (Transformers, timm, PEFT or SetFit), a PyTorch checkpoint, an
    ONNX file, torchvision:NAME, or a fitted estimator that joblib saved. Several make an ensemble.
    """
    try:
        with progress() as show:
            show("Loading PyTorch", None)
            with needs_extra("export", "Exporting a model"):
                import edgeuq.export

            result = edgeuq.export.export(
                sources, output, sample=sample, on_progress=show, **arguments
            )
    except KeyboardInterrupt:
        click.echo("The export was interrupted. No bundle is left half-written.", err=True)
        raise

    from edgeuq.bundle import open_bundle
    from edgeuq.cli.description import describe

    describe(open_bundle(result.path))
    if result.speed_up:
        click.echo(
            f"\nHere a row is {result.speed_up:.1f} times as fast as before, with both in fp32."
        )
    if len(result.choices) > 1:
        print()
        print_table(
            [
                (
                    choice.sample + ("  (chosen)" if choice.sample == sample else ""),
                    str(choice.sites),
                    f"{choice.passes(20):.2f} passes",
                )
                for choice in result.choices
            ],
            ("--sample", "sites", "estimated cost at K = 20"),
            text_columns=1,
        )
    click.echo(f"\nWrote {output or result.path.name}")
