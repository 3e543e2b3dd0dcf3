from pathlib import Path
from typing import Any

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command
from edgeuq.cli.score import score
from edgeuq.cli.terminal import print_table, progress, size_text
from edgeuq.errors import OptionError

_FROM_SCORE = "method k seed dropout_rate measure raw coverage keep_top max_error".split()


@click.command(cls=Command, params=[each for each in score.params if each.name in _FROM_SCORE])
@options.bundle()
@click.option("-o", "--output", required=True, type=options.PATH, help="The .onnx file to write.")
@click.option("--force", is_flag=True, help="Replace the files of an earlier pack.")
@click.option("--early-exit", is_flag=True, hidden=True)  # known, so as to be refused by name
def pack(output: Path, early_exit: bool, **arguments: Any) -> None:
    """Write one ONNX file that scores without Python.

    It takes the model's own inputs, and gives the fields that `score` gives with these options.
    The settings that make those inputs, and any tokenizer or filter bank, are written beside it.
    """
    from edgeuq.pack import pack as write_pack

    if early_exit:
        raise OptionError(
            "Cannot pack --early-exit, since a packed graph takes every row through every block. "
            "Leave it out to pack the full model."
        )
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
