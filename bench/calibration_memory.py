"""The peak memory of `edgeuq calibrate` with mc, for a model of many classes. Linux only.

python bench/calibration_memory.py
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

from edgeuq.export import export

FEATURES = 64
# In a process of its own, which has never loaded PyTorch.
MEASURE = """
import sys
from edgeuq.bench.machine import proc_field
from edgeuq.calibration import calibrate
calibrate(*sys.argv[1:3], method="mc", k=int(sys.argv[3]))
print(int(proc_field("self/status", "VmHWM").split()[0]) / 1024)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--classes", type=int, default=1_000)
    parser.add_argument("--k", type=int, default=20)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    layers = [nn.Linear(FEATURES, 512), nn.ReLU(), nn.Dropout(0.1)]
    model = nn.Sequential(*layers, nn.Linear(512, arguments.classes)).eval().requires_grad_(False)
    model[-1].weight *= 30
    rows = torch.randn(arguments.rows, FEATURES)
    labels = torch.distributions.Categorical(logits=model(rows) / 2).sample()
    names = [f"x{at}" for at in range(FEATURES)]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        data, bundle = Path(folder, "rows.csv"), Path(folder, "model.edgeuq")
        table, header = np.column_stack([rows, labels]), ",".join([*names, "label"])
        np.savetxt(data, table, "%.6g", ",", header=header, comments="")
        export(model, bundle, preprocess={"features": names})
        start = time.perf_counter()
        command = [sys.executable, "-c", MEASURE, data, bundle, str(arguments.k)]
        peak = float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    print(f"{time.perf_counter() - start:.0f} s, with a peak of {peak:.0f} MiB")


if __name__ == "__main__":
    main()
