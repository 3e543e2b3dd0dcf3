import json
import shlex
import subprocess
import sys

import pytest

from tests.blob_files import write_blobs


@pytest.fixture(autouse=True)
def folder(mlp_bundle, copy_of, tmp_path):
    copy_of(mlp_bundle)
    write_blobs(tmp_path / "train.csv", 300, seed=1)
    write_blobs(tmp_path / "validation.csv", 1000, seed=2)
    write_blobs(tmp_path / "test.csv", 100, seed=3)


def results(run):
    assert run.exit_code == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]


def test_fit_calibrate_and_score(run_cli):
    assert "60 held-out rows" in run_cli("fit", "novelty", "train.csv").stdout
    printed = run_cli("calibrate", "validation.csv").stdout
    assert "ECE" in printed and "All 1,000 rows set" in printed
    assert "--method mc --k 20 --seed 0" in run_cli("info").stdout

    options = ("score", "test.csv", "--coverage", 0.5, "--max-error", 0.2)
    rows, kept = results(run_cli(*options)), results(run_cli(*options, "--keep-top"))
    assert list(rows[0])[-5:] == ["novelty", "hybrid", "set", "defer", "defer_reason"]
    assert {row["defer"] for row in rows} == {True, False}
    assert [] in [row["set"] for row in rows]
    assert all(row["set"] == [row["prediction"]] for row in kept)
    raw = results(run_cli("score", "test.csv", "--raw"))
    assert raw[0]["confidence"] != rows[0]["confidence"]


def test_the_command_in_a_refusal_is_the_remedy(run_cli):
    options = ("--method", "mc", "--k", 7, "--seed", 3, "--dropout-rate", 0.5, "--coverage", 0.9)
    refusal = run_cli("score", "test.csv", *options)
    assert refusal.exit_code == 1
    command = refusal.stderr.partition("with: edgeuq ")[2].replace("DATA", "validation.csv")
    assert run_cli(*shlex.split(command)).exit_code == 0
    assert len(results(run_cli("score", "test.csv", *options))) == 100


def test_a_file_of_skipped_rows_still_has_the_fitted_columns(run_cli, tmp_path):
    run_cli("fit", "novelty", "train.csv")
    run_cli("calibrate", "validation.csv", "--sets", "aps")
    (tmp_path / "bad.csv").write_text("x1,x2,x3,x4\n1,2,3,nan\n")
    options = ("--coverage", 0.9, "--max-error", 0.2, "--on-error", "skip", "--format", "csv")
    header = run_cli("score", "bad.csv", *options).stdout.splitlines()[0]
    assert header.endswith("novelty,hybrid,set,defer,defer_reason,error")


def test_fitting_needs_only_what_a_device_has(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "onnx", "scipy", "sklearn"]))
from edgeuq.cli import main
for line in ("fit novelty train.csv", "calibrate validation.csv", "score test.csv --coverage .9"):
    main(line.split(), standalone_mode=False)
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert b'"set": [' in run.stdout, run.stderr
