"""`edgeuq monitor` on files as they are saved, across runs, and its page."""

import dataclasses
import gzip
import html
import json
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pandas
import pytest

from edgeuq import EdgeuqError
from edgeuq.cli import main
from edgeuq.monitor import Monitor, report
from edgeuq.scoring.job import Job
from edgeuq.uncertainty.options import ScoreOptions
from tests.deployed import foreign
from tests.stored_bundles import RELEASED

FLAGS = {
    "classes": "--coverage 0.9 --max-error 0.2 --max-miss b=0.1 --max-novelty 0.98",
    "faults": "--coverage 0.9 --max-error 0.3",
    "numbers": "--coverage 0.9",
}


def as_lines(results):
    return "".join(json.dumps(each) + "\n" for each in results)


@pytest.fixture
def stream(deployed):
    model = deployed()
    return model.results(700, 5) + model.results(200, 6, foreign)


@pytest.fixture
def monitor(run_cli, deployed):
    def run(*arguments, name="classes", **more):
        return run_cli("monitor", "-b", deployed(name).bundle, *arguments, **more)

    return run


def test_an_alarm_is_a_json_line_and_status_3(monitor, stream):
    quiet = monitor(input=as_lines(stream[:700]))
    assert (quiet.exit_code, quiet.stdout, quiet.stderr) == (0, "", "No alarm in 700 results.\n")
    done = monitor("-", input=as_lines(stream))
    (alarm,) = map(json.loads, done.stdout.splitlines())
    assert done.exit_code == 3 and alarm["what"] == "novelty"
    assert 690 < alarm["since"] <= 702 < alarm["row"] < 715


def test_both_commands_take_every_option_of_scoring():
    names = {each.name for each in dataclasses.fields(ScoreOptions)} - {"sampling"}
    for command in ("monitor", "serve"):
        taken = {each.name for each in main.commands[command].params}
        assert taken >= names | {"method", "k", "seed", "dropout_rate", "early_exit"}
    assert Job.of({"k": 3, "threads": 1, "raw": True}).asked == {"k": 3, "raw": True}


def resaved(folder):
    """The same results, after each of the ways in which people keep them."""
    lines, table = (folder / "r.jsonl").read_text(), (folder / "r.csv").read_text()
    frame = pandas.read_json(folder / "r.jsonl", lines=True, dtype=False)
    cells = pandas.read_csv(folder / "r.csv")
    header, *body = table.splitlines(keepends=True)
    yield "r.csv", table
    yield "joined.csv", "".join([header, *body[:99], header, *body[99:]])
    yield "pandas.jsonl", frame.to_json(orient="records", lines=True)
    yield "pandas.csv", cells.to_csv()
    yield "lists.csv", frame.drop(columns="probabilities", errors="ignore").to_csv(index=False)
    excel = cells.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    yield "excel.csv", "\ufeff" + excel.replace("True", "TRUE").replace("False", "FALSE")
    ordered = (json.dumps(json.loads(line), sort_keys=True) for line in lines.splitlines())
    yield "sorted.log", "\n\n".join(ordered)
    yield "r.jsonl.gz", gzip.compress(lines.encode())
    yield "powershell.jsonl", lines.encode("utf-16")


@pytest.mark.parametrize("name", FLAGS)
def test_every_way_of_saving_gives_the_same(name, deployed, run_cli, monitor, tmp_path):
    model, flags = deployed(name), FLAGS[name].split()
    rows, labels = model.draw(300, 5)
    rows[200:] *= 5
    rows[[0, 1, 50]] = np.nan  # so that the first results are errors
    frame = pandas.DataFrame(rows, columns=list("abcd" if name == "numbers" else "pqrs"))
    frame["label"] = [";".join(each) if isinstance(each, list) else each for each in labels]
    frame.to_csv(tmp_path / "rows.csv", index=False)
    scoring = ["score", "rows.csv", "-b", model.bundle, "--keep", "label", "--on-error", "skip"]
    for output in ("r.jsonl", "r.csv"):
        assert run_cli(*scoring, *flags, "-o", output).exit_code == 0

    def watched(file):
        done = monitor(file, *flags, "--label-column", "label", "-o", "s.json", name=name)
        return done.exit_code, done.stdout, done.stderr, (tmp_path / "s.json").read_text()

    expected = watched("r.jsonl")
    assert expected[0] == 3 and "300 results, 3 with an error, 297 with a label" in expected[2]
    for file, content in resaved(tmp_path):
        (tmp_path / file).write_bytes(content if isinstance(content, bytes) else content.encode())
        assert watched(file) == expected, file


def test_a_torn_line_is_passed_over_and_named(monitor, stream):
    lines = as_lines(stream[:100])
    done = monitor(input=lines[40:] + lines[:70] + "\n" + lines + lines[:70])
    assert done.exit_code == 0 and "No alarm in 199 results" in done.stderr
    assert re.findall(r"line (\d+) is not a JSON object", done.stderr) == ["1", "101", "202"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na fine film,1\n", "does not hold results"),
        ('{"text": "a fine film"}\n', "Row 1 is not a result"),
        ('{\n "row": 1,\n "prediction": "a"\n}\n', "is not results: line 1"),
        (lambda r: [r[0], r[1] | {"novelty": "high"}], "Row 2: its `novelty` cannot be 'high'"),
        (lambda r: [r[0] | {"least_confidence": None}], "Row 1: its `least_confidence` cannot be"),
        (lambda r: [r[0] | {"prediction": 1}], "Row 1: this model has no label '1'"),
    ],
)
def test_what_is_not_results_is_refused(monitor, stream, content, message):
    done = monitor(input=content if isinstance(content, str) else as_lines(content(stream)))
    assert done.exit_code == 1 and message in done.stderr


def test_mistakes_with_labels_and_paths_are_named(monitor, deployed, tmp_path):
    results = deployed().results(3, 5, coverage=0.9)
    (tmp_path / "r.jsonl").write_text(as_lines([*results, *[results[0] | {"label": "z"}] * 9]))
    for flags, message in {
        "--label-column truth": "names 'truth', but the results have only 'label'",
        "-o r.jsonl": "would destroy an input",
        "--state r.jsonl": "Cannot read r.jsonl",
        "--state s -o s": "need a file each",
        "--state nowhere/s": "Cannot write",
    }.items():
        done = monitor("r.jsonl", "--coverage", 0.9, *flags.split())
        assert done.exit_code == 1 and message in done.stderr, flags
    lacking = monitor("r.jsonl", "--coverage", 0.9, "--label-column", "label")
    assert "lacks these labels, so their rows count as mistakes: 'z' (9)" in lacking.stderr
    unlabelled = monitor("--coverage", 0.9, "--label-column", "truth", input=as_lines(results))
    assert "None of 3 results has a label in 'truth'" in unlabelled.stderr
    (tmp_path / "r.jsonl").write_text(as_lines(results))
    for flags in ([], ["--label-column", "label"]):
        later = monitor("r.jsonl", "--coverage", 0.9, "--state", "s", *flags)
    assert "3 with a label" in later.stderr
    assert "hold only errors" in monitor(input='{"row": 1, "error": "bad"}').stderr


def test_runs_with_a_state_equal_one_run(monitor, stream, tmp_path):
    whole = monitor("-o", "whole.json", "--every", 2, input=as_lines(stream))
    parts = [
        monitor("--state", "s", "-o", "parts.json", "--every", 2, input=as_lines(stream[part]))
        for part in (slice(301), slice(301, 704), slice(0), slice(704, None))
    ]
    assert [each.exit_code for each in parts] == [0, 0, 0, 3] and parts[3].stdout == whole.stdout
    assert (tmp_path / "parts.json").read_text() == (tmp_path / "whole.json").read_text()
    lasting = monitor("--state", "s", input=as_lines(stream[-50:]))
    assert lasting.exit_code == 3 and json.loads(lasting.stdout)["repeat"]
    other = monitor("--state", "s", "--raw", input="")
    assert other.exit_code == 1 and "another calibration or other options" in other.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"s", "whole.json", "parts.json"}


def test_a_log_that_grows_is_counted_once(monitor, stream, tmp_path):
    log, lines = tmp_path / "log.jsonl", as_lines(stream[:300])
    for content, counts in [
        (as_lines(stream[:101])[:-30], "100 results"),  # its writer is within a line
        (lines, "200 new results, 300 in all"),
        (lines, "no new result, 300 in all"),
        (as_lines(stream[300:700]), "400 new results, 700 in all"),  # it was rotated
        (as_lines(stream[300:305]), "5 new results, 705 in all"),
    ]:
        log.write_text(content)
        assert f"No alarm in {counts}." in monitor(log, "--state", "s").stderr


def test_no_row_is_lost_or_counted_twice_through_rotations(monitor, stream, tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_text(as_lines(stream[:100]))
    assert "100 results" in monitor(log, "--state", "s").stderr
    (tmp_path / "log.jsonl.3").write_text(as_lines(stream[600:700]))  # from before the first run
    (tmp_path / "log.jsonl.2.gz").write_bytes(gzip.compress(as_lines(stream[:150]).encode()))
    (tmp_path / "log.jsonl.1").write_text(as_lines(stream[150:250]))
    log.write_text(as_lines(stream[250:300]))
    assert "200 new results, 300 in all" in monitor(log, "--state", "s").stderr
    assert "100 new results" in monitor(*tmp_path.glob("log*"), "--state", "s").stderr
    (tmp_path / "copy.jsonl").write_text(as_lines(stream[150:250]))
    log.write_text(as_lines(stream[700:]))
    done = monitor(*sorted(tmp_path.glob("log*")), "copy.jsonl")
    assert "in 550 results" in done.stderr and 350 < json.loads(done.stdout)["row"] < 365


def test_half_a_line_of_csv_waits_for_its_end(monitor, stream, tmp_path):
    table = pandas.DataFrame(stream[:50]).drop(columns="probabilities").to_csv(index=False)
    for content, counts in ((table[:-4], "49 results"), (table, "1 new result, 50 in all")):
        (tmp_path / "log.csv").write_text(content)
        assert counts in monitor("log.csv", "--state", "s").stderr


def test_a_full_disk_does_not_end_the_watch(deployed, stream, tmp_path):
    (folder := tmp_path / "disk").mkdir()
    (tmp_path / "log.jsonl").write_text(as_lines(stream * 6))
    watching = Monitor(deployed().bundle, output=folder / "summary.json")
    alarms = watching.follow(tmp_path / "log.jsonl")
    next(alarms)
    shutil.rmtree(folder)
    with pytest.raises(EdgeuqError, match="Cannot write"):
        list(alarms)
    assert watching.rows == 6 * len(stream)


def test_a_state_survives_a_kill(monitor, deployed, stream, tmp_path):
    state = tmp_path / "s"
    command = [sys.executable, "-m", "edgeuq", "monitor", "-b", deployed().bundle, "--state", state]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as process:
        try:
            print(as_lines(stream[:702]), file=process.stdin, flush=True)
            while not state.exists() or json.loads(state.read_text())["summary"]["rows"] < 702:
                assert process.poll() is None
                time.sleep(0.05)
            assert "Another monitor is using" in monitor("--state", state, input="").stderr
        finally:
            process.kill()
    rest = monitor("--state", state, input=as_lines(stream[702:]))
    assert rest.exit_code == 3 and rest.stdout == monitor(input=as_lines(stream)).stdout


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:300],
        lambda text: text.replace('"levels":[', '"levels":[0,'),
        lambda text: text.replace('"tracks":{"novelty"', '"tracks":{"other"'),
        lambda text: text.replace('"strides":[1', '"strides":[0'),
        lambda text: text.replace('"stretch_rows":8', '"stretch_rows":0'),
        lambda text: text.replace('"hits":[', '"hits":[0,'),
    ],
)
def test_a_damaged_state_is_refused_and_kept(monitor, stream, tmp_path, damage):
    monitor("--state", "s", input=as_lines(stream))
    (tmp_path / "s").write_text(damaged := damage((tmp_path / "s").read_text()))
    done = monitor("--state", "s", input="")
    assert done.exit_code == 1 and re.search("Cannot read s: .* delete it", done.stderr)
    assert (tmp_path / "s").read_text() == damaged


def test_the_page_marks_the_alarms(monitor, run_cli, deployed, stream, tmp_path):
    alarm = json.loads(monitor("-o", "<b>.json", input=as_lines(stream)).stdout)
    assert run_cli("report", "<b>.json", "-o", "page.html").exit_code == 0
    page = (tmp_path / "page.html").read_text()
    assert html.escape(alarm["message"]) in page and f"At row {alarm['row']}" in page
    assert "<b>" not in page and "says nothing of how often the model is right" in page
    assert set(re.findall(r'(?:href="|src="|url\()(.)', page)) == {"#"}
    assert ["#b42318" in chart for chart in page.split("<figure>")[1:]] == [True, False, False]
    mixed = run_cli("report", "<b>.json", RELEASED / "text-results.json", "-o", "page.html")
    assert mixed.exit_code == 1 and "a report of their own" in mixed.stderr
    report(Monitor(deployed().bundle).summary(), tmp_path / "page.html")
    assert "No result has been watched yet" in (tmp_path / "page.html").read_text()
