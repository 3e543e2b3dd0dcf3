"""Recordings from a file, a pipe and Python, against windows that NumPy cuts."""

import json
from itertools import pairwise

import numpy as np
import pandas
import pytest

import edgeuq
from edgeuq.bench import bench, report
from edgeuq.calibration import calibrate
from edgeuq.tables.times import as_seconds
from tests.recordings.pump import CHANNELS, LENGTH, pump_bundle, recording

pytestmark = pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return pump_bundle(tmp_path_factory.mktemp("recordings"))


@pytest.fixture
def bundle(exported, copy_of):
    return copy_of(exported)


def lines(done):
    assert done.exit_code == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("hop", [1, 3, 11])
def test_windows_are_those_of_numpy_from_a_file_a_pipe_and_python(bundle, run_cli, tmp_path, hop):
    frame, model = recording(0, 100), edgeuq.load(bundle)
    frame.to_csv(tmp_path / "run.csv", sep=";", index=False)
    cut = np.lib.stride_tricks.sliding_window_view(frame[CHANNELS].to_numpy(), LENGTH, 0)[::hop]
    expected = model.score(cut.transpose(0, 2, 1)).probabilities[:, 1]
    stream, pieces = model.stream(hop=hop), pairwise([0, 1, 7, 7, 40, 40, 100])
    command = ["score", "-b", bundle, "--hop", hop]
    for results in (
        lines(run_cli(*command, "run.csv")),
        lines(run_cli(*command, input=frame.to_csv(index=False))),
        [each for start, end in pieces for each in stream.add(frame[start:end])],
    ):
        found = [each["probabilities"]["fault"] for each in results]
        np.testing.assert_allclose(found, expected, atol=1e-5)
        ends = pandas.to_datetime([each["end"] for each in results])
        assert ends.tolist() == frame["datetime"][LENGTH - 1 :: hop].tolist()


def test_no_window_spans_a_gap_or_a_bad_sample(bundle, run_cli, tmp_path):
    frame = recording(0, 40).assign(datetime=np.r_[0:20, 100:120]).astype({"heat": object})
    frame.loc[25, "heat"] = "broken"
    frame.to_csv(tmp_path / "run.csv", index=False)
    done = run_cli("score", "run.csv", "-b", bundle, "--hop", 6)
    spans = [(each["start"], each["end"]) for each in lines(done)]
    assert spans == [(0, 7), (6, 13), (12, 19), (106, 113), (112, 119)]
    assert "1 bad sample or the 1 gap" in done.stderr and "Left out 5 samples" in done.stderr


def test_one_fault_is_one_event(bundle, run_cli, tmp_path):
    for name, seeds in (("known", range(12)), ("new", range(20, 26))):
        (tmp_path / name).mkdir()
        for seed in seeds:
            recording(seed).to_csv(tmp_path / name / f"{seed}.csv", index=False)
    reading = edgeuq.ReadOptions(hop=2)
    (fit,) = calibrate(tmp_path / "known", bundle, method="softmax", reading=reading, coverage=0.9)
    assert fit.events.events == 12 and fit.events.missed.value == 0

    (event,) = lines(run_cli("score", "new/20.csv", "-b", bundle, "--events"))
    assert event["label"] == "fault" and "10:03:10" < event["start"][11:] < "10:03:40"
    assert "10:04:50" < event["end"][11:] < "10:05:30"
    stream = edgeuq.load(bundle).stream(events=True)
    raised, ended = stream.add(recording(20)) + stream.finish()
    assert raised["end"] is None and ended["confidence"] == pytest.approx(event["confidence"])

    results = bench(tmp_path / "new", bundle, method="softmax", device="cpu")
    figures = results.runs[0].methods[0].calibrated.metrics
    assert figures["false_alarms"].value < figures["raw_false_alarms"].value / 3
    report(results, tmp_path / "report.html")
    assert "Are the events right?" in (tmp_path / "report.html").read_text()


def test_a_model_without_a_window_takes_no_hop(mlp_bundle, run_cli):
    done = run_cli("score", "-b", mlp_bundle, "--events", input="1,2,3,4\n")
    assert done.exit_code == 1 and "these rows are none" in done.stderr


def test_a_spreadsheets_days_are_not_seconds():
    for cells in (["46090.5", "46090.75"], ["2026/03/09 12:00:00", "2026-03-09T18:00:00Z"]):
        assert np.diff(as_seconds(cells, "datetime")) == 6 * 3600


def test_a_piece_of_nothing_but_bad_samples_does_not_end_a_stream(bundle):
    stream, frame = edgeuq.load(bundle).stream(hop=8), recording(0, 18).astype(object)
    frame[8:10] = None
    pieces = [stream.add(frame[start:end]) for start, end in pairwise([0, 8, 10, 18])]
    assert list(map(len, pieces)) == [1, 0, 1]
