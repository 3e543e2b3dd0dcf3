from pathlib import Path
from typing import Any

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command
from edgeuq.cli.terminal import print_table, progress, size_text


@click.command(cls=Command)
@options.sampling()
@options.deciding
@options.raw
@options.no_policy
@options.bundle()
@click.option("-o", "--output", required=True, type=options.PATH, help="The .onnx file to write.")
@click.option("--force", is_flag=True, help="Replace the files of an earlier pack.")
@options.early_exit
def pack(output: Path, **arguments: Any) -> None:
    """Write one ONNX file that scores without Python.

    It takes the model's own inputs, and gives the fields that `score` gives with these options.
    The settings that make those inputs, and any tokenizer or filter bank, are written beside it.
    """
    from edgeuq.pack import pack as write_pack

    with progress() as show:
        result = write_pack(output, on_progress=show, **arguments)
    beside = [str(path) for path in (result.settings_path, *result.companion_paths)]
    check = f"within {result.parity_error:.1e} of score on {result.checked_rows} made-up rows"
    print_table(
        [
            ["wrote", f"{result.path} ({size_text(result.size)})"],
            ["beside it", ", ".join(beside)],
            ["inputs", ", ".join(result.inputs)],
            ["outputs", ", ".join(result.outputs)],
            ["calibrated", "yes" if result.calibrated else "no"],
            ["checked", check],
        ]
    )
