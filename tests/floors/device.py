"""A plugin for the device's half of `make test-floors`: skips what a workstation must run."""

import re

import pytest

_ONLY_ON_A_WORKSTATION = re.compile(
    r"(?:No module named|needs the package) '(torch|transformers|onnxscript|ray|tritonclient)'"
)


def _skip_if_lacking(report):
    if report.failed and (lacking := _ONLY_ON_A_WORKSTATION.search(str(report.longrepr))):
        reason = f"a device has no {lacking[1]}"
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, reason)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skip_if_lacking((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skip_if_lacking((yield))
