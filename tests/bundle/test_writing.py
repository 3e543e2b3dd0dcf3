"""A bundle appears whole or not at all."""

import dataclasses
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from edgeuq import EdgeuqError
from edgeuq.bundle import Part, content_name, open_bundle, staged_bundle, update_bundle


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_an_interrupted_export_leaves_the_earlier_bundle(number, mlp_bundle, copy_of, tmp_path):
    bundle = copy_of(mlp_bundle)
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(120)\n")
    torch.save({}, tmp_path / "model.pt")
    before = contents(tmp_path)
    command = ["export", "model.pt", "--code", "slow.py", "-o", bundle, "--force"]
    with subprocess.Popen(
        [sys.executable, "-B", "-m", "edgeuq", *command],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not any(tmp_path.glob(".*.partial/*")) and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(number)
        errors = process.stderr.read()
    if number == signal.SIGKILL:  # the next writer clears up what it left
        with pytest.raises(ZeroDivisionError), staged_bundle(bundle, force=True):
            raise ZeroDivisionError
    else:
        assert errors == "The export was interrupted. No bundle is left half-written.\n"
        assert process.returncode == 128 + number
    assert contents(tmp_path) == before


def test_only_a_bundle_is_replaced_and_only_with_force(mlp_bundle, text_bundle, copy_of, tmp_path):
    bundle = copy_of(mlp_bundle)
    with pytest.raises(EdgeuqError, match="force=True"), staged_bundle(bundle):
        pass
    with pytest.raises(EdgeuqError, match="not a bundle"), staged_bundle(tmp_path, force=True):
        pass
    with pytest.raises(EdgeuqError, match="folder exists"), staged_bundle(tmp_path / "no/m.edgeuq"):
        pass
    opened = open_bundle(bundle)
    with staged_bundle(bundle, force=True) as staging:
        shutil.copytree(text_bundle, staging, dirs_exist_ok=True)
    assert contents(bundle) == contents(text_bundle)
    assert list(tmp_path.iterdir()) == [bundle]
    with pytest.raises(EdgeuqError, match=r"changed|replaced"):
        opened.read("head.onnx")


def test_writers_at_once_all_take_effect(mlp_bundle, copy_of):
    bundle = open_bundle(copy_of(mlp_bundle))

    def add(number):
        content = bytes([number])
        part = Part(kind="note", file=content_name("note", content, ".bin"), fitted_to={})
        update_bundle(
            bundle, {part.file: content}, lambda m: dataclasses.replace(m, parts=(*m.parts, part))
        )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(12)))
    updated = open_bundle(bundle.folder)
    updated.verify()
    assert len(updated.manifest.parts) == 12
