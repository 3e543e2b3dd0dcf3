"""Time and peak memory from process start to the first answer, against another checkout.

    python bench/first_answer.py sst2.edgeuq --against OTHER_CHECKOUT

Every start is a new process, and the contenders take turns. The bundle's files are in the page
cache. The last line opens the same bundle as a folder of links, whose files are hashed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ANSWER = """
import json, sys, time, edgeuq
edgeuq.load(sys.argv[1], device="cpu").score(["a fine film"], method="mc").fields()
done, used = time.time(), time.process_time()
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([done, used, int(peak.split()[1]) / 1024]))
"""


def start(checkout: Path, bundle: Path) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of processor time, and MiB."""
    began = time.time()
    said = subprocess.run(
        [sys.executable, "-P", "-c", ANSWER, bundle],
        env=os.environ | {"PYTHONPATH": str(checkout)},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    done, used, peak = json.loads(said)
    return done - began, used, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", type=Path, help="a bundle of text, which both can read")
    parser.add_argument("--against", type=Path, required=True, help="another checkout of edgeuq")
    parser.add_argument("--starts", type=int, default=9)
    arguments = parser.parse_args()
    here, bundle = Path(__file__).resolve().parents[1], arguments.bundle.resolve()

    with tempfile.TemporaryDirectory() as scratch:
        (links := Path(scratch, bundle.name)).mkdir()
        for file in bundle.iterdir():
            (links / file.name).symlink_to(file)
        contenders = {
            "the other checkout": (arguments.against.resolve(), bundle),
            "this checkout": (here, bundle),
            "this one, as links": (here, links),
        }
        rounds = [
            [start(*each) for each in contenders.values()] for _ in range(1 + arguments.starts)
        ]

    medians = [
        [statistics.median(figure) for figure in zip(*starts, strict=True)]
        for starts in zip(*rounds[1:], strict=True)  # the first round warms the caches
    ]
    size = sum(file.stat().st_size for file in bundle.iterdir())
    print(f"{bundle.name}, {size / 1e6:.0f} MB; medians of {arguments.starts} starts")
    first_seconds, _, first_peak = medians[0]
    for name, (seconds, used, peak) in zip(contenders, medians, strict=True):
        print(
            f"{name:<20} {seconds:6.3f} s ({seconds / first_seconds - 1:+4.0%}), "
            f"{used:6.3f} s of processor, {peak:4.0f} MiB ({peak - first_peak:+.0f})"
        )
    print(f"Hashing the links costs {medians[2][0] - medians[1][0]:.3f} s.")


if __name__ == "__main__":
    main()
