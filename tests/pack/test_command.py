import errno
import hashlib
import os
from pathlib import Path

import pytest

from tests.pack.reader import read_settings

FILES = ["m.onnx", "m.settings.json", "m.tokenizer.json"]


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_flags_reach_the_file(run_cli, fitted):
    flags = "--method mc --measure entropy --coverage 0.9 --keep-top --max-error 0.2".split()
    done = run_cli("pack", "-b", fitted, "-o", "m.onnx", *flags)
    assert (done.exit_code, done.stderr) == (0, "")
    assert "set, defer" in done.stdout and sorted(contents()) == FILES[:2]
    assert read_settings(Path("m.onnx"))["scoring"] == {
        **{"method": "mc", "k": 20, "seed": 0, "dropout_rate": None, "measure": "entropy"},
        **{"calibrated": True, "coverage": 0.9, "keep_top": True, "max_error": 0.2},
        **{"max_miss": None, "max_novelty": None, "max_width": None, "early_exit": False},
    }


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-o m.onnx --early-exit", "has no exits"),
        ("-o m.onnx --coverage 0.9", "is not calibrated"),
        ("-o m.onnx --method laplace", "is not fitted"),
        ("-o m.onnx --measure novelty", "edgeuq fit novelty"),
        ("-o m.json", "ends in .onnx"),
        ("-o absent/m.onnx", "no folder absent"),
        ("-o {bundle}/head.onnx --force", "inside the bundle"),
    ],
)
def test_refusals_name_their_cause(run_cli, mlp_bundle, flags, cause):
    done = run_cli("pack", "-b", mlp_bundle, *flags.format(bundle=mlp_bundle).split())
    assert done.exit_code == 1 and cause in done.stderr and not contents()


@pytest.mark.parametrize("name", FILES)
def test_even_force_spares_a_file_of_another_origin(run_cli, text_bundle, name):
    own = (text_bundle / ("head.onnx" if name == "m.onnx" else "tokenizer.json")).read_bytes()
    Path(name).write_bytes(own)
    done = run_cli("pack", "-b", text_bundle, "-o", "m.onnx", "--force")
    assert done.exit_code == 1 and "did not write it" in done.stderr
    assert contents() == {name: own}


def test_an_earlier_pack_is_replaced_only_by_force_and_whole(run_cli, text_bundle, monkeypatch):
    command = ("pack", "-b", text_bundle, "-o", "m.onnx")
    assert run_cli(*command).exit_code == 0
    before = contents()
    assert "--force" in run_cli(*command, "--method", "mc").stderr

    synced = []

    def fill_the_disk_at_the_last_file(descriptor):
        synced.append(descriptor)
        if len(synced) == len(FILES):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_the_disk_at_the_last_file)
        assert "No space left" in run_cli(*command, "--method", "mc", "--force").stderr
    assert contents() == before

    Path(".m.onnx.0123abcd.partial").write_text("left by a crash")
    assert run_cli(*command, "--method", "mc", "--force").exit_code == 0
    after = contents()
    assert sorted(after) == FILES and after["m.onnx"] != before["m.onnx"]
    sums = {name: hashlib.sha256(after[name]).hexdigest() for name in FILES[::2]}
    assert read_settings(Path("m.onnx"))["sha256"] == sums
