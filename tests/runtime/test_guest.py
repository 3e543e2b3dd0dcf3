"""edgeuq inside someone else's program, and inside a container."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import edgeuq
from edgeuq import EdgeuqError, OptionError
from edgeuq.calibration import calibrate
from edgeuq.runtime.devices.cores import thread_limit
from edgeuq.scoring import score
from tests.blobs import leaning_texts
from tests.stored_bundles import RELEASED, TEXT

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run_program(code, *arguments):
    environment = {k: v for k, v in os.environ.items() if k != "ORT_INTRA_OP_NUM_THREADS"}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_hosts_warning_filters_and_csv_limit_are_never_touched(tmp_path):
    code = """
import csv, sys, warnings
import openpyxl, PIL.Image, edgeuq
from edgeuq.scoring import score
text, images, picture, folder = sys.argv[1:]
book = openpyxl.Workbook()
book.active.append(["text"]), book.active.append(["fine"]), book.save(f"{folder}/a.xlsx")
open(f"{folder}/a.csv", "w").write('id,text\\n1,"' + "fine, " * 40_000 + '"')

def work():
    edgeuq.load(images).score([picture])
    for name in ("a.xlsx", "a.csv"):
        score(f"{folder}/{name}", text, output=f"{folder}/out.jsonl")

limit = csv.field_size_limit()
work()  # libraries may set filters as they are imported
filters, swaps = list(warnings.filters), []
enter = warnings.catch_warnings.__enter__
warnings.catch_warnings.__enter__ = lambda self: swaps.append(self) or enter(self)
work()
assert (swaps, warnings.filters, csv.field_size_limit()) == ([], filters, limit)
"""
    run_program(code, TEXT, RELEASED / "image-fp16.edgeuq", RELEASED / "image.png", tmp_path)


@on_linux
def test_no_thread_leaves_the_cores_that_were_given():
    code = """
import os, sys
os.sched_setaffinity(0, given := {min(os.sched_getaffinity(0))})
import edgeuq
from edgeuq.runtime import engine
engine._LIGHT_WORK = 0
edgeuq.load(sys.argv[1], threads=1).score(["a fine film", "dull"])
alone = len(os.listdir("/proc/self/task"))
(model := edgeuq.load(sys.argv[1])).score(["a fine film", "dull"])
threads = os.listdir("/proc/self/task")
assert len(threads) <= alone and all(os.sched_getaffinity(int(each)) == given for each in threads)
"""
    run_program(code, TEXT)


@on_linux
@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
    ],
)
def test_a_quota_limits_the_threads(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert thread_limit(tmp_path) == expected


@pytest.mark.parametrize(
    "name", ["method", "k", "seed", "dropout_rate", "masks", "measure", "coverage", "max_error"]
)
def test_a_list_for_one_value_is_a_bad_option(name):
    with pytest.raises(OptionError):
        edgeuq.load(TEXT).score("fine", **{"method": "mc", name: [20]})


def test_a_mount_point_is_told_what_to_mount(tmp_path, copy_of, monkeypatch):
    (rows := tmp_path / "rows.txt").write_text("fine")
    (out := tmp_path / "out.jsonl").write_text("earlier")
    mounted = copy_of(TEXT)

    def busy(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(Path, "replace", busy)
    monkeypatch.setattr(os.path, "ismount", lambda path: path == mounted)
    with pytest.raises(EdgeuqError, match="Mount the folder that holds it"):
        score(rows, TEXT, output=out)
    with pytest.raises(EdgeuqError, match="Mount the folder that holds it"):
        calibrate(leaning_texts(100, 7), TEXT, output=mounted, force=True)
    assert out.read_text() == "earlier"
