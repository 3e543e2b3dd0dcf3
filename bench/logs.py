"""What `serve --log` costs a request, what a kill costs the log, and what a long log costs to read.

python bench/logs.py cost [sst2.edgeuq]
python bench/logs.py kills
python bench/logs.py long
"""

import argparse
import itertools
import json
import os
import random
import signal
import tempfile
import threading
import time
import warnings
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

import numpy as np
from scaling import command
from serving import in_parallel, post, post_bare, request, server, timed

from edgeuq import scoring
from edgeuq.calibration import calibrate
from edgeuq.export import export
from edgeuq.monitor import Monitor

ROW, TEXT = [0.5, 1, 0, 0], "a film that is long , loud and not nearly as clever as it thinks"
BLOCK, SECONDS = 20, 10


def tiny_bundle(folder):
    """With its rows."""
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(0)
    rows = rng.normal(size=(20_000, 4))
    truth = (3 * rows[:, :3] + rng.gumbel(size=(len(rows), 3))).argmax(axis=1)
    model = LogisticRegression().fit(rows[:1000], truth[:1000])
    bundle = export(model, folder / "tiny.edgeuq", example=rows[:1000]).path
    calibrate((rows[1000:10_000], truth[1000:10_000]), bundle, max_error=0.1)
    return bundle, rows[10_000:]


def cost(folder, bundle):
    """Servers take turns. Each pair is started anew, since two processes differ a little."""
    body = request(TEXT if bundle else ROW)
    bundle, times = bundle or tiny_bundle(folder)[0], ([], [])
    for _ in range(3):
        logging = server(bundle, "--threads", "1", "--log", str(folder / "log.jsonl"))
        with server(bundle, "--threads", "1") as a, logging as b, a() as plain, b() as logged:
            plain.connect(), logged.connect()
            end = time.monotonic() + SECONDS
            while time.monotonic() < end:
                for connection, own in zip((plain, logged), times, strict=True):
                    own += [timed(post_bare, connection, body)[0] for _ in range(BLOCK)]
    for name, figure in (("Median", np.median), ("Mean", np.mean)):
        without, with_log = map(figure, times)
        print(f"{name}: {without:.3f} ms, and {with_log:.3f} logged: {with_log / without - 1:+.1%}")


def kills(folder):
    bundle, log, answered, latest_loss = tiny_bundle(folder)[0], folder / "log.jsonl", {}, 0.0

    def ask(connection, _):
        answered[post(connection, request(ROW))[1]["results"][0]["id"]] = time.monotonic()

    def kill(pid):
        killed.append(time.monotonic())
        os.kill(pid, signal.SIGKILL)

    for _ in range(10):
        answered.clear()
        with server(bundle, "--log", str(log)) as connect, suppress(OSError, HTTPException):
            pid = int(Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()[-1])
            killed = []
            threading.Timer(random.uniform(1.5, 3), kill, [pid]).start()
            in_parallel(connect, itertools.count(), ask, 8)
        ids, torn = [], 0
        for line in log.read_text().splitlines():
            try:
                ids.append(json.loads(line)["id"])
            except ValueError:
                torn += 1
        lost = answered.keys() - set(ids)
        latest_loss = max([latest_loss, *(killed[0] - answered[name] for name in lost)])
    list((monitor := Monitor(bundle)).follow(log))
    print(
        f"{len(ids):,} results, {len(ids) - len(set(ids))} ids twice, {torn} torn lines. The "
        f"monitor read {monitor.summary().rows:,}. No lost answer was over {latest_loss:.2f} s "
        "before a kill."
    )


def long(folder):
    (bundle, rows), seed, log = tiny_bundle(folder), folder / "seed.jsonl", folder / "log.jsonl"
    np.save(folder / "rows.npy", rows)
    scoring.score(folder / "rows.npy", bundle, output=folder / "results.jsonl", log=seed)
    lines, copies = seed.read_bytes(), itertools.count()
    for total, more in ((1, 100), (10, 900)):
        with log.open("ab") as file:
            for copy in itertools.islice(copies, more):
                file.write(lines.replace(b'"id": "r', b'"id": "r%d' % copy))
        runs = {
            "sample": command("sample", log, "-o", folder / f"{total}.csv"),
            "monitor": command("monitor", log, "-b", bundle, "-o", folder / "summary.json"),
        }
        for name, (seconds, mebibytes) in runs.items():
            print(
                f"{name}, {total} million results: {seconds:.0f} s, {mebibytes:.0f} MiB", flush=True
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cost", "kills", "long"])
    parser.add_argument("bundle", type=Path, nargs="?", help="of a text model, for the cost")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        if given.what == "cost":
            cost(Path(scratch), given.bundle)
        else:
            {"kills": kills, "long": long}[given.what](Path(scratch))
