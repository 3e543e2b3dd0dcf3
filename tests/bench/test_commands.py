import dataclasses
import json
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

from edgeuq.bench.formatting import cautions
from edgeuq.cli import main

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "onnx", "matplotlib", "jinja2", "PIL"]))
from edgeuq.cli import main
main()
"""


@pytest.mark.usefixtures("hurried")
def test_tables_fit_80_columns_and_the_recommended_commands_run(fitted, monkeypatch, tmp_path):
    monkeypatch.chdir(fitted[0].folder)
    monkeypatch.setenv("COLUMNS", "80")
    results, page = str(tmp_path / "r.json"), tmp_path / "r.html"
    done = CliRunner().invoke(main, ["bench", "test.csv", "--ood", "ood.csv", "-o", results])
    assert done.exit_code == 0, done.output
    lines = done.stdout.splitlines()
    commands = [line for line in lines if line.startswith("    edgeuq score")]
    assert lines[0] == "What to do" and len(commands) == 1
    assert "Method: Calibrated " in done.stdout
    assert max(len(line) for line in lines if line not in commands) <= 80
    for command in commands:
        scored = CliRunner().invoke(main, shlex.split(command.replace("INPUT", "ood.csv"))[1:])
        assert scored.exit_code == 0, scored.output
    assert json.loads(scored.stdout.splitlines()[0])["defer"] in (True, False)
    assert CliRunner().invoke(main, ["report", results, "-o", str(page)]).exit_code == 0
    assert "<svg" in page.read_text() and "What the promise costs" in page.read_text()


def test_bench_needs_no_extra_but_onnxruntime(workshop):
    workshop.bundle("m.edgeuq", dropout=False)
    data = workshop.file("d.csv", *workshop.rows(30, 0))
    command = [sys.executable, "-c", WITHOUT_EXTRAS, "bench", data]
    done = subprocess.run(command, cwd=workshop.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "peak MiB" in done.stdout and "edgeuq calibrate" in done.stdout


def test_cut_texts_and_nodes_on_the_cpu_are_reported(fitted):
    results = fitted[2]
    assert not cautions(results)
    run = dataclasses.replace(
        results.runs[0], device="cuda", truncated=7, heavy_nodes_on_cpu={"Conv": 2}
    )
    cut, misplaced = cautions(dataclasses.replace(results, runs=(run,)))
    assert cut.startswith("7 of the 500 rows") and "ran on the CPU (2 Conv)" in misplaced
