"""Real runs of pytest, on a few tests that skip in each of the ways there are."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TESTS = """
import pytest

def test_runs(): pass

@pytest.mark.xfail
def test_known_fault(): assert False

@pytest.mark.skipif(True, reason="downloads a model")
def test_model(): pass

def test_rows(data_folder): pass

def test_parity(gpu): pass
"""


@pytest.fixture
def run_pytest(tmp_path):
    """With this suite's own conftest.py, whose fixtures give the reasons."""
    (tmp_path / "test_some.py").write_text(TESTS)

    def run(may_skip, *flags):
        env = {k: v for k, v in os.environ.items() if not k.startswith(("EDGEUQ_", "PYTEST_"))}
        env |= {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        env |= {} if may_skip is None else {"EDGEUQ_MAY_SKIP": may_skip}
        command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.conftest", *flags]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        lines = (done.stdout + done.stderr).splitlines()
        return done.returncode, [x for x in lines if " skipped: " in x or x[:5].isupper()]

    return run


@pytest.mark.parametrize("may_skip", [None, "gpu data"])
def test_skips_are_summarised_and_pass_where_they_are_expected(run_pytest, may_skip):
    status, lines = run_pytest(may_skip)
    assert (status, len(lines)) == (0, 3)
    assert lines[0] == "1 skipped: downloads a model (test_some.py)"
    assert "EDGEUQ_GPU" in lines[1] and "EDGEUQ_DATA" in lines[2]


@pytest.mark.parametrize("flags", [[], ["-p", "xdist.plugin", "-n", "1"]], ids=["alone", "xdist"])
def test_any_other_skip_fails_the_run_by_name(run_pytest, tmp_path, flags):
    (tmp_path / "test_whole.py").write_text("import pytest; pytest.importorskip('no_such_module')")
    status, lines = run_pytest("gpu", *flags)
    failed = {line.split()[1] for line in lines if line.startswith("FAILED")}
    assert status == 1
    assert failed == {"test_some.py::test_model", "test_some.py::test_rows", "test_whole.py"}


def test_a_misspelt_lack_is_refused(run_pytest):
    status, lines = run_pytest("gpus")
    assert status == pytest.ExitCode.USAGE_ERROR and "not ['gpus']" in lines[0]
