"""Time and peak memory of `edgeuq score` on 100,000 and on 1,000,000 rows of numbers, on Linux.

python bench/scaling.py
"""

import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from torch import nn

import edgeuq
from edgeuq.export import export
from edgeuq.modalities.sources import read_chunks
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.tables.results.writer import open_results

FEATURES = 16
# Runs the command in a process that then reports its own peak, which a fork would inherit.
MEASURED = """
import atexit, re, edgeuq.cli
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
edgeuq.cli.main()"""


def command(*arguments) -> tuple[float, float]:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, *arguments], capture_output=True, check=True
    )
    return time.perf_counter() - start, int(done.stdout.split()[-1]) / 1024


def steps(bundle: Path, data: Path, output: Path) -> dict[str, float]:
    model, seconds = edgeuq.load(bundle), dict.fromkeys(("parsing", "scoring", "writing"), 0.0)
    with open_results(output, None, model.labels) as results:
        times = [time.perf_counter()]
        for chunk in read_chunks(data, NumberReader((FEATURES,))):
            times.append(time.perf_counter())
            fields = model.score(chunk.inputs, method="mc").fields()
            times.append(time.perf_counter())
            results.write(chunk, fields)
            times.append(time.perf_counter())
    return {step: float(np.diff(times)[i::3].sum()) for i, step in enumerate(seconds)}


def main(folder: Path) -> None:
    warnings.simplefilter("ignore")
    layers = [nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Dropout(0.2)]
    bundle = export(nn.Sequential(*layers, nn.Linear(64, 3)), folder / "mlp.edgeuq").path
    small, large, output = folder / "small.csv", folder / "large.csv", folder / "results.jsonl"
    np.savetxt(small, np.random.default_rng(0).normal(size=(100_000, FEATURES)), "%.5f", ",")
    large.write_bytes(small.read_bytes() * 10)
    figures = [
        command("score", data, "-b", bundle, "--method", "mc", "-o", output)
        for data in (small, large)
    ]
    for rows, (seconds, mebibytes) in zip((100_000, 1_000_000), figures, strict=True):
        print(f"{rows:>9,} rows: {seconds:.2f} s, {mebibytes:.0f} MiB")
    print("ratios: {:.2f} of the time, {:.2f} of the memory".format(*np.divide(*figures[::-1])))
    for step, seconds in steps(bundle, small, output).items():
        print(f"{step}: {seconds * 10:.1f} microseconds a row")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
