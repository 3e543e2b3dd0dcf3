import dataclasses
import html
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from edgeuq import EdgeuqError, EdgeuqWarning
from edgeuq.bench import Estimate, bench, charts, read_results, report
from edgeuq.bench.formatting import written
from edgeuq.bench.results import Point
from edgeuq.calibration import calibrate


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


def text_of(page):
    body = re.sub(r"<svg.*?</svg>", "", page[page.index("<body>") :], flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def test_it_opens_with_one_action_for_machines_that_agree(page):
    assert re.search("<h2>(.*)</h2>", page)[1] == "What to do"
    assert re.findall("Method (Calibrated softmax).*?Promise (At most 30%)", text_of(page)) == [
        ("Calibrated softmax", "At most 30%")
    ]


def test_a_quantity_has_one_value(page, fitted):
    text, softmax = text_of(page), fitted[2].runs[0].methods[0]
    table_line = r"softmax, calibrated (\S+) \S+ \S+ \S+ (\S+)"
    accuracy, ece = re.search(table_line, text[text.index("NLL Brier") :]).groups()
    deferred, error = re.search(r"softmax 30% (\S+) \S+ (\S+)", text).groups()
    time = re.search(r"mean ms .*? softmax ([\d.]+)", text)[1]
    assert float(time) == pytest.approx(softmax.latency.mean_ms, rel=0.02)
    for pattern, value in {
        r"softmax, calibrated: ECE (\S+)": ece,
        r"Deferred (\S+)": deferred,
        r"Here (\S+) of the accepted": error,
        r"against (\S+) of all rows": f"{1 - float(accuracy):.1%}",
        r"A row takes (\S+) ms": time,
    }.items():
        assert set(re.findall(pattern, text)) == {value}, pattern
    assert "equal-mass" not in text and "encoder ms" not in text


@pytest.mark.parametrize(
    ("metric", "figure", "expected"),
    [
        ("nll", (0.2084, 0.19, 0.23), ("0.208", "0.190", "0.230", ".022")),
        ("rmse", (0.00042, 0.0004, 0.00045), ("0.00042", "0.00040", "0.00045", ".00003")),
        ("rmse", (3e-9, 2e-9, 4e-9), ("3.0e-09", "2.0e-09", "4.0e-09", "1.0e-09")),
        ("rmse", (1234.5678, 990, 1400), ("1,235", "990", "1,400", "245")),
        ("deferred", (0.0001, 0, 0.002), ("<0.1%", "0.0%", "0.2%", "0.2")),
    ],
)
def test_a_figure_keeps_its_digits_at_any_scale(metric, figure, expected):
    assert dataclasses.astuple(written(metric, Estimate(*figure))) == expected


def test_no_reliability_curve_joins_a_small_bin(fitted, monkeypatch):
    bins = [Point(0.5, 0, 1), Point(0.6, 1, 2), Point(0.7, 0.5, 22), Point(0.8, 0.8, 30)]
    bins += [Point(0.9, 0.9, 300), Point(0.99, 0, 1)]
    run = fitted[2].runs[0]
    raw = dataclasses.replace(run.methods[0].raw, curves={"reliability": tuple(bins)})
    method = dataclasses.replace(run.methods[0], raw=raw, calibrated=None)
    monkeypatch.setattr(charts, "as_svg", lambda axes: axes)
    (chart,) = charts.reliability_charts({"": dataclasses.replace(run, methods=(method,))}, "", "")
    expected = [(17.1 / 25, 13 / 25), (0.8, 0.8), (270.99 / 301, 270 / 301)]
    np.testing.assert_allclose(chart.svg.lines[1].get_xydata(), expected)
    assert charts.pooled(bins[:2]) == [Point(pytest.approx(1.7 / 3), pytest.approx(2 / 3), 3)]


@pytest.mark.usefixtures("hurried")
def test_measures_that_rank_alike_share_a_line(workshop, page, run_cli):
    def two_classes(count, seed):
        rows, _ = workshop.rows(count, seed)
        noise = np.random.default_rng(seed).gumbel(size=(count, 2))
        return rows, (workshop.logits(rows)[:, :2] / 2 + noise).argmax(axis=1)

    bundle, output = workshop.two_classes("m.edgeuq"), workshop.folder / "r.json"
    calibrate(two_classes(200, 1), bundle, method="softmax")
    data = workshop.file("d.csv", *two_classes(300, 2))
    printed = run_cli("bench", data, "-b", bundle, "--method", "softmax", "-o", output).stdout
    shared = r"\n  least-confidence .*\n    = entropy = pl-variance\n  energy "
    assert len(re.findall(shared, printed)) == 2 and "softmax, raw or calibrated" in printed
    text = text_of(page_of(output, workshop.folder))
    # In the chart's legend and in two tables, and nowhere alone.
    assert text.count("least-confidence = entropy = pl-variance") == text.count("entropy") == 3
    of_three_classes = text_of(page)
    assert "= entropy" not in of_three_classes
    raw = of_three_classes.split("softmax, raw, where that differs")[1].split("mc K=20")[0]
    assert "entropy" in raw and "energy" not in raw  # which no calibration changes


@pytest.mark.usefixtures("hurried")
@pytest.mark.parametrize(("shared", "is_banner"), [(1, False), (20, False), (21, True)])
def test_the_warning_of_calibration_rows_is_in_proportion(
    fitted, tmp_path, recwarn, monkeypatch, shared, is_banner
):
    workshop, bundle, _ = fitted
    pairs = zip(workshop.rows(1000, 2), workshop.rows(400 - shared, 5), strict=True)
    results = bench(tuple(np.r_[old[:shared], new] for old, new in pairs), bundle, method="softmax")
    monkeypatch.setattr(charts, "as_svg", lambda axes: "")
    style = re.search(f'class="(\\w+)">{shared} of the 400 rows', page_of(results, tmp_path))[1]
    assert style == ("caution" if is_banner else "note")
    assert any("used to calibrate" in str(each.message) for each in recwarn) == is_banner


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
        (lambda text: text.replace('version": 3', 'version": 4'), "format 4.*Upgrade"),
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
