import dataclasses
import html
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from edgeuq import EdgeuqError, EdgeuqWarning
from edgeuq.bench import bench, read_results, report


def page_of(results, folder):
    report(results, folder / "report.html")
    return (folder / "report.html").read_text()


@pytest.fixture(scope="module")
def page(fitted, tmp_path_factory):
    workshop, _, results = fitted
    board = dataclasses.replace(results.machine, processor="<i>Board</i>")
    elsewhere = dataclasses.replace(results, machine=board, ood=None)
    return page_of([workshop.folder / "results.json", elsewhere], tmp_path_factory.mktemp("page"))


def test_names_stay_text(page, fitted):
    for name in ("<script>alert(1)</script>", "<i>Board</i>", "<b>.edgeuq"):
        assert name not in page and html.escape(name) in page


def test_the_page_needs_nothing_from_outside(page):
    links = re.findall(r'(?:href="|src="|url\()(.)', page)
    assert set(links) == {"#"}


def test_machines_share_their_quality_and_keep_their_latency(page, fitted):
    assert page.count("<section>") == 1
    assert page.count("mc K=20, calibrated: ECE") == 1
    assert "on cpu [1]" in page and "on cpu [2]" in page
    assert f"{fitted[2].runs[0].methods[1].calibrated.metrics['nll'].value:.3f}<small>" in page


@pytest.mark.usefixtures("hurried")
def test_different_data_is_never_pooled(workshop):
    bundle, (rows, _) = workshop.regressor("m.edgeuq"), workshop.rows(20, 0)
    results = [bench(workshop.file("d.csv", rows, rows[:, at]), bundle) for at in (0, 1)]
    with pytest.warns(EdgeuqWarning, match="3 different sets of rows"):
        page = page_of([*results, bench(None, bundle)], workshop.folder)
    assert page.count("<section>") == 3 and "RMSE" in page


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "not JSON, or is cut short"),
        (lambda text: "[1]", "does not hold edgeuq results"),
        (lambda text: text.replace('version": 1', 'version": 3'), "format 3.*Upgrade"),
        (lambda text: text.replace('"timings": 20', '"timings": "20"'), r"latency\.timings"),
        (lambda text: json.dumps(json.loads(text) | {"runs": []}), "measurements are missing"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(fitted, tmp_path, damage, message):
    (tmp_path / "bad.json").write_text(damage((fitted[0].folder / "results.json").read_text()))
    with pytest.raises(EdgeuqError, match=rf"bad\.json.*{message}"):
        read_results(tmp_path / "bad.json")


def test_the_missing_extra_is_named(fitted, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(EdgeuqError, match=r"\.\[report\]"):
        page_of(fitted[2], tmp_path)


def test_a_results_file_is_not_overwritten(fitted):
    path = fitted[0].folder / "results.json"
    with pytest.raises(EdgeuqError, match="would destroy an input"):
        report(path, path)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_fits_a_phone(page, tmp_path):
    # Headless Chromium has no window as narrow as a phone, so a frame stands in for one.
    (tmp_path / "phone.html").write_text(
        f'<iframe width="360" srcdoc="{html.escape(page)}" onload="'
        "const root = this.contentDocument.documentElement;"
        "const chart = root.querySelector('svg').getBoundingClientRect();"
        'document.title = [root.scrollWidth - root.clientWidth, chart.width]"></iframe>'
    )
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [shutil.which("chromium"), *(f"--{flag}" for flag in flags.split())]
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "phone.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    overflow, chart_width = map(float, re.search(r"<title>([\d.,]+)</title>", dom)[1].split(","))
    assert overflow == 0 and chart_width > 280
