"""Scoring in forked children. Each parent is a new process, so that its children really exit."""

import os
import subprocess
import sys

import pytest

from tests.skips import needs_openvino

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PARENT = """
import gc, multiprocessing, os, shutil, signal, sys, threading, time, warnings
from pathlib import Path
import numpy as np, edgeuq
from tests.stored_bundles import NUMBERS, TEXT, answer, cases, truncate

warnings.simplefilter("ignore")

def load(bundle, **options):
    folder = shutil.copytree(bundle, Path(f"{len(os.listdir())}.edgeuq"))
    model = edgeuq.load(folder, **options)
    truncate(folder)
    return model

def check(model, chosen):
    for case in chosen:
        found, stored = answer(model, case)["uncertainty"], case["fields"]["uncertainty"]
        np.testing.assert_allclose(found, stored, 2e-4, 2e-4)

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        sys.exit()  # with all of an interpreter's clearing up
    assert os.waitpid(child, 0)[1] == 0, work
"""


@pytest.fixture
def run_parent(tmp_path):
    def run(code, **environment):
        (scratch := tmp_path / "scratch").mkdir()
        environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(scratch)}
        done = subprocess.run(
            [sys.executable, "-c", PARENT + code],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        assert len(list(scratch.glob("edgeuq*/*"))) <= 1  # one copy serves every child

    return run


def test_children_score_free_the_model_and_exit_after_the_parents_threads_slept(run_parent):
    code = """
models = [load(TEXT, threads=2), load(TEXT, threads=2, early_exit=True), load(NUMBERS, threads=2)]
every = [cases(TEXT), cases(TEXT, True), cases(NUMBERS)]
in_child(lambda: check(models[0], every[0][:1]))  # forked after loading alone
for model, chosen in zip(models, every):
    check(model, chosen[:2])
del model
time.sleep(2)

def score_all():
    for model, chosen in zip(models, every):
        check(model, chosen)

def score_and_fork_again():
    score_all()
    in_child(lambda: check(models[0], every[0][:2]))

in_child(score_and_fork_again)
in_child(lambda: (models.clear(), gc.collect()))
in_child(lambda: None)
score_all()
with multiprocessing.get_context("fork").Pool(2) as pool:
    texts = every[0][0]["rows"][:4]
    found = [each.confidence[0] for each in pool.map_async(models[0].score, texts).get(60)]
np.testing.assert_allclose(found, every[0][0]["fields"]["confidence"][:4], 2e-4)
"""
    run_parent(code, TOKENIZERS_PARALLELISM="true")


def test_a_fork_amid_other_threads_inherits_no_held_lock(run_parent):
    code = """
single = load(TEXT, threads=1)
check(single, cases(TEXT)[:1])
sessions = [each.runner for each in single._engine.session.by_file.values()]

def reuses_the_parents_sessions():
    check(single, cases(TEXT)[:2])
    assert sessions == [each.runner for each in single._engine.session.by_file.values()]

in_child(reuses_the_parents_sessions)

model, holding, stop = load(TEXT, threads=2), threading.Event(), threading.Event()

def hold_every_lock():
    with model._engine.session._lock:
        holding.set()
        stop.wait()

def keep_scoring():
    while not stop.is_set():
        check(single, cases(TEXT))
        load(TEXT, threads=2)

for work in (hold_every_lock, keep_scoring):
    threading.Thread(target=work).start()
holding.wait()
try:
    for _ in range(3):
        in_child(lambda: [check(each, cases(TEXT)[1:4]) for each in (model, single)])
finally:
    stop.set()
"""
    run_parent(code)


@pytest.mark.parametrize("device", ["gpu", "openvino"])
def test_a_child_is_told_that_a_device_does_not_survive_the_fork(run_parent, device):
    if device == "openvino":
        needs_openvino()
    code = f"""
import pytest
from edgeuq.runtime.devices import discovery
discovery.PROVIDERS["gpu"] = discovery.PROVIDERS["cpu"]
model = load(TEXT, device="{device}")

def refused():
    for use in (lambda: check(model, cases(TEXT)[:1]), lambda: load(TEXT, device="{device}")):
        with pytest.raises(edgeuq.DeviceError, match="does not survive a fork.*spawn"):
            use()
    check(edgeuq.load(TEXT, device="cpu"), cases(TEXT)[:1])

in_child(refused)
check(model, cases(TEXT)[:1])
"""
    run_parent(code)
