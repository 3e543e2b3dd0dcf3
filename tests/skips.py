"""Every run ends by saying which tests skipped and why, and CI fails on a skip it did not expect.

EDGEUQ_MAY_SKIP lists what a machine lacks, such as `gpu data`. Where it is set, even to nothing,
a skip for any other reason fails the run.
"""

import importlib.util
import os
import re
from collections import defaultdict

import pytest

# What a machine may lack, and the reasons that tests give for it. No other reason is ever excused.
LACKS = {
    "gpu": r"set EDGEUQ_GPU to a device",
    "data": r"set EDGEUQ_DATA|downloads (a model|from the hub)",
    "node": r"needs Node.js",
    "no-gpu": r"CUDA works here|on a machine with no GPU",
    "x86-64": r"could not import 'onnxruntime_ep_|needs (EDGEUQ_GPU_WHEEL|x86-64)",
}


def pytest_configure(config):
    lacks = os.environ.get("EDGEUQ_MAY_SKIP")
    if unknown := set((lacks or "").split()) - set(LACKS):
        raise pytest.UsageError(f"EDGEUQ_MAY_SKIP takes {list(LACKS)}, not {sorted(unknown)}.")
    if not hasattr(config, "workerinput"):  # xdist's workers send their reports here
        config.pluginmanager.register(Skips(None if lacks is None else lacks.split()))


class Skips:
    def __init__(self, lacks):
        self._lacks = lacks
        self._tests = defaultdict(set)  # by reason

    def pytest_runtest_logreport(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            self._tests[report.longrepr[2].removeprefix("Skipped: ")].add(report.nodeid)

    pytest_collectreport = pytest_runtest_logreport  # a whole file can skip as it is imported

    def _is_excused(self, reason):
        return self._lacks is None or any(re.search(LACKS[each], reason) for each in self._lacks)

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.OK and not all(map(self._is_excused, self._tests)):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self._tests:
            terminalreporter.section("tests that did not run")
        for reason, tests in sorted(self._tests.items()):
            if self._is_excused(reason):
                files = ", ".join(sorted({test.partition("::")[0] for test in tests}))
                terminalreporter.line(f"{len(tests)} skipped: {reason} ({files})", yellow=True)
            else:
                for test in sorted(tests):
                    terminalreporter.line(f"FAILED {test} must run here: {reason}", red=True)


def needs_openvino():
    """Without importing it, which would let its telemetry send."""
    if importlib.util.find_spec("openvino") is None:
        pytest.skip("needs the openvino extra")
