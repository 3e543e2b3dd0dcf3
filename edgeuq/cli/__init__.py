"""The `edgeuq` command. Each command's file imports the heavy modules only when it runs."""

import click

from edgeuq.cli.bench import bench
from edgeuq.cli.build import build
from edgeuq.cli.calibrate import calibrate
from edgeuq.cli.devices import devices
from edgeuq.cli.export import export
from edgeuq.cli.fit import fit
from edgeuq.cli.info import info
from edgeuq.cli.monitor import monitor
from edgeuq.cli.pack import pack
from edgeuq.cli.report import report
from edgeuq.cli.sample import sample
from edgeuq.cli.score import score
from edgeuq.cli.serve import serve
from edgeuq.version import VERSION


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(VERSION, prog_name="edgeuq")
@click.option("--debug", is_flag=True, help="Show the traceback of an error.")
def main(debug: bool) -> None:
    """Uncertainty from a trained model, on ONNX Runtime.

    Build a bundle once, where PyTorch is installed. Then score with it on any device.
    """


for each in (
    build,
    export,
    score,
    bench,
    report,
    calibrate,
    fit,
    pack,
    serve,
    monitor,
    sample,
    info,
    devices,
):
    main.add_command(each)
