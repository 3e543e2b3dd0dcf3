"""Events and `--max-miss` on real recordings of a pump, and what a long recording costs.

    python bench/recordings.py pump DATA
    python bench/recordings.py scaling

Each split deals the 34 labelled recordings anew: 10 train a detector, 14 calibrate, and 10 test.
"""

import argparse
import tarfile
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scaling import command
from torch import nn

import edgeuq
from edgeuq import scoring
from edgeuq.bench import bench
from edgeuq.calibration import calibrate
from edgeuq.export import export

WINDOW, HOP, MAX_MISS = 32, 4, 0.25
FIGURES = ("events_missed", "false_alarms", "event_delay")


class Detector(nn.Module):
    """It sees each channel's level, spread and trend."""

    def __init__(self, channels):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3 * channels, 32), nn.Tanh(), nn.Linear(32, 2))

    def forward(self, windows):
        trend = windows[:, WINDOW // 2 :].mean(1) - windows[:, : WINDOW // 2].mean(1)
        spread = (windows.var(1) + 1e-4).log() / 4
        return self.layers(torch.cat([windows.mean(1).asinh(), spread, trend.asinh()], 1))


def exported(tables, bundle):
    channels = list(tables[0].columns[1:9])
    normal = [each.query("anomaly == 0")[channels] for each in tables]
    mean = np.median([each.mean() for each in normal], axis=0)
    std = np.median([each.std() for each in normal], axis=0)  # the rig ran at several loads
    cut = (sliding_window_view((t[channels].to_numpy() - mean) / std, WINDOW, 0) for t in tables)
    windows = torch.tensor(np.concatenate([each[::HOP] for each in cut])).float().transpose(1, 2)
    truth = torch.tensor(np.concatenate([t.anomaly[WINDOW - 1 :: HOP] for t in tables])).long()
    torch.manual_seed(0)
    model = Detector(len(channels))
    optimiser = torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.01)
    for _ in range(150):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(windows), truth).backward()
        optimiser.step()
    settings = {"features": channels, "window": WINDOW, "mean": mean.tolist(), "std": std.tolist()}
    return export(model, bundle, labels="ok,fault", preprocess=settings).path


def one_split(files, folder):
    train, parts = files[:10], {"calibration": files[10:24], "test": files[24:]}
    for name, own in parts.items():
        (folder / name).mkdir()
        for at, file in enumerate(own):
            (folder / name / f"{at}.csv").write_bytes(file.read_bytes())
    bundle = exported([pd.read_csv(each, sep=";") for each in train], folder / "pump.edgeuq")
    reading = edgeuq.ReadOptions(hop=HOP, label_column="anomaly")
    calibrate(folder / "calibration", bundle, reading=reading, max_miss={"fault": MAX_MISS})
    results = bench(folder / "test", bundle, method="softmax", device="cpu", reading=reading)
    metrics = results.runs[0].methods[0].calibrated.metrics
    names = [prefix + name for prefix in ("", "raw_") for name in FIGURES]
    keeping = edgeuq.ReadOptions(keep=("anomaly",))
    scoring.score(folder / "test", bundle, output=folder / "results.csv", reading=keeping)
    rows = pd.read_csv(folder / "results.csv")
    faults = rows[rows.anomaly == 1]
    return {name: metrics[name].value for name in names if name in metrics} | {
        "windows_missed": ((faults.prediction == "ok") & ~faults.defer).mean(),
        "raw_windows_missed": (faults.prediction == "ok").mean(),
        "deferred": rows.defer.mean(),
    }


def pump(data, folder, splits):
    with tarfile.open(data / "pump/recordings.tar.gz") as archive:
        archive.extractall(folder / "all", filter="data")
    files = sorted(each for each in folder.glob("all/*/*.csv") if "free" not in each.name)
    rng, found = np.random.default_rng(0), []
    for split in range(splits):
        (own := folder / str(split)).mkdir()
        try:
            found.append(one_split(list(rng.permutation(files)), own))
        except edgeuq.OptionError as error:
            print(f"Split {split} was refused: {error}")
    table = pd.DataFrame(found)
    print(table.describe().T[["count", "mean", "min", "max"]].to_string(float_format="%.3f"))
    for name in ("windows_missed", "raw_windows_missed"):
        print(f"{name} is above {MAX_MISS} in {(table[name] > MAX_MISS).sum()} of {len(table)}")


def scaling(folder):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200_000, 9)).round(4), columns=["time", *"abcdefgh"])
    bundle = exported([table[:500].assign(anomaly=np.arange(500) // 250)], folder / "m.edgeuq")
    for times in (0.001, 1, 10):
        whole = pd.concat([table] * max(times, 1))[: round(times * len(table))]
        whole.assign(time=range(len(whole))).to_csv(file := folder / "run.csv", index=False)
        flags = ("-b", bundle, "--hop", str(HOP), "-o", folder / "results.jsonl")
        print(
            "{:>9,} samples: {:.2f} s, {:.0f} MiB".format(
                len(whole), *command("score", file, *flags)
            )
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["pump", "scaling"])
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--splits", type=int, default=20)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        if given.what == "pump":
            pump(given.data, Path(scratch), given.splits)
        else:
            scaling(Path(scratch))
