"""What the first release makes of the files that this one writes."""

import os
import subprocess
import sys

import numpy as np
import pytest

from edgeuq.bench import bench
from edgeuq.calibration import calibrate
from tests.blobs import blobs
from tests.manual import ROOT
from tests.multi_label.test_commands import export_faults

pytestmark = pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", "7f3ad69", "edgeuq"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("it needs the git history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)

    def run(*arguments, rows=""):
        command = [sys.executable, "-m", "edgeuq", *arguments]
        env = os.environ | {"PYTHONPATH": str(folder)}
        return subprocess.run(
            command, input=rows, cwd=folder, env=env, capture_output=True, text=True
        )

    assert "0.1.0" in run("--version").stdout
    return run


def test_it_still_scores_a_bundle_that_uses_nothing_new(
    first_release, mlp_bundle, copy_of, run_cli
):
    calibrate(blobs(200, 1), bundle := copy_of(mlp_bundle), method="softmax")
    arguments = ("score", "-b", bundle, "--coverage", "0.9")
    then, now = first_release(*arguments, rows="1,2,0,0\n"), run_cli(*arguments, input="1,2,0,0\n")
    assert '"set"' in now.stdout and then.stdout == now.stdout

    calibrate(blobs(200, 1), bundle, method="mc")  # whose mutual information it would calibrate
    assert "it has format 2" in first_release(*arguments, rows="1,2,0,0\n").stderr


def test_it_refuses_format_2_by_its_version(first_release, tmp_path, run_cli, hurried):
    bundle = export_faults(tmp_path, ("Sigmoid",)).path
    assert "devices need edgeuq 0.2" in run_cli("info", bundle).stdout
    bench(bundle=bundle, method="softmax", output=(results := tmp_path / "results.json"))
    for arguments in (("info", bundle), ("report", results, "-o", tmp_path / "report.html")):
        refusal = first_release(*arguments).stderr
        assert "it has format 2, and this edgeuq reads up to 1. Upgrade edgeuq" in refusal


def test_only_the_command_that_raises_the_format_says_so(mlp_bundle, copy_of, run_cli, tmp_path):
    np.savez(rows := tmp_path / "rows.npz", **dict(zip("Xy", blobs(200, 1), strict=True)))
    arguments = ("calibrate", rows, "-b", copy_of(mlp_bundle), "--method", "mc")
    first, second = run_cli(*arguments), run_cli(*arguments)
    assert "has format 2, so devices need edgeuq 0.2" in first.stdout
    assert second.exit_code == 0 and "has format" not in second.stdout
