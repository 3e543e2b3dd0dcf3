"""What raises an alarm and what does not, for every task."""

import dataclasses
import json

import numpy as np
import pandas
import pytest
from scipy import stats

import edgeuq
from edgeuq import BundleError, OptionError, RowError
from edgeuq.bundle import open_bundle, update_bundle
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_novelty
from edgeuq.monitor import Monitor
from tests.deployed import TEXT_LIMITS, classes, foreign
from tests.stored_bundles import TEXT

pytestmark = pytest.mark.filterwarnings("ignore:.*(is weaker than|does not know this fit)")
LIMITS = {"coverage": 0.9, "max_error": 0.2, "max_miss": {"b": 0.1}, "max_novelty": 0.98}


def whats(alarms):
    return {alarm.what for alarm in alarms}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("classes", {}),
        ("classes", {"raw": True}),
        ("classes", {"method": "mc", "measure": "hybrid", "keep_top": True, **LIMITS}),
        ("classes", {"top_classes": 1, **LIMITS}),
        ("faults", {"coverage": 0.9, "max_error": 0.3, "max_miss": {"hot": 0.1}}),
        ("faults", {"coverage": 0.8, "keep_top": True, "top_classes": 2, "method": "mc"}),
        ("numbers", {"coverage": 0.9}),
        ("numbers", {"raw": True}),
        ("numbers", {"method": "gaussian", "coverage": 0.8}),
        ("numbers", {"method": "quantile", "coverage": 0.8}),
        ("text", {"coverage": 0.9}),
        ("text", {"early_exit": True, "method": "mc"}),
        ("text", {"early_exit": True, "coverage": 0.9, **TEXT_LIMITS}),
    ],
    ids=str,
)
def test_rows_like_the_calibration_rows_raise_no_alarm(deployed, name, options):
    model, label = deployed(name), "label" if "coverage" in options else None
    results = model.results(600 if name == "text" else 4000, 5, **options)
    monitor = Monitor(model.bundle, label_column=label, **options)
    assert monitor.update(results) == []
    summary = monitor.summary()
    assert (summary.watched, summary.labelled) == (len(results), len(results) * bool(label))
    for subject in summary.subjects:  # so the reference describes what these options give
        for event in subject.events if not subject.what.startswith(("max-e", "max-m")) else ():
            if (trials := sum(event.trials)) and not options.get("keep_top"):
                assert sum(event.hits) / trials == pytest.approx(event.expected, abs=0.09)


@pytest.mark.parametrize(
    ("name", "change", "what", "words"),
    [
        ("classes", foreign, "novelty", "The novelty rose"),
        ("classes", lambda x: x * [0.2, 0.2, 0.2, 1], "confidence", "had a confidence under 0."),
        ("classes", lambda x: np.add(x, [0, 0, 2, 0]), "prediction", "'c' became more common"),
        ("faults", lambda x: x - [9, 0, 0, 0], "prediction", "'hot' became rarer"),
        ("numbers", lambda x: x * 6, "prediction", "had a prediction"),
    ],
)
def test_a_change_is_named_and_dated(deployed, name, change, what, words):
    model = deployed(name)
    monitor = Monitor(model.bundle)
    alarms = monitor.update(model.results(1000, 5) + model.results(900, 6, change))
    (alarm,) = [each for each in alarms if each.what == what]
    assert 1000 < alarm.row < 1300 and abs(alarm.since - 1001) < 40
    assert words in alarm.message and f"since about row {alarm.since:,}" in alarm.message
    assert alarm.observed > alarm.expected


def test_a_lasting_change_is_told_rarely_and_a_new_one_at_once(deployed):
    model = deployed()
    usual, odd = model.results(1000, 5), model.results(1000, 6, foreign)
    monitor = Monitor(model.bundle)
    first, reminder, second = monitor.update(odd * 3 + usual + odd[:50])
    assert [each.repeat for each in (first, reminder, second)] == [False, True, False]
    assert reminder.since == first.since and 1000 < reminder.row < 1200
    assert 4000 < second.row < 4020
    summary = monitor.summary()
    assert summary.alarm_count == 2 and abs(summary.alarms[0].until - 3000) < 10


@pytest.mark.parametrize(
    ("name", "options", "relabel", "broken"),
    [
        ("classes", LIMITS, lambda _: "b", {"coverage", "max-error", "max-miss"}),
        ("classes", {"max_miss": {"b": 0.1}}, lambda _: "c", set()),
        ("faults", {"coverage": 0.9, "max_error": 0.3}, lambda _: "hot", {"coverage", "max-error"}),
        ("faults", {"max_miss": {"worn": 0.1}}, lambda _: ["worn"], {"max-miss"}),
        ("numbers", {"coverage": 0.9}, lambda value: value + 8, {"coverage"}),
    ],
)
def test_only_labels_show_that_a_promise_is_broken(deployed, name, options, relabel, broken):
    model = deployed(name)
    results = [r | {"label": relabel(r["label"])} for r in model.results(1500, 5, **options)]
    assert Monitor(model.bundle, **options).update(results) == []
    some = [each if at % 3 else each | {"label": None} for at, each in enumerate(results)]
    monitor = Monitor(model.bundle, label_column="label", **options)
    assert whats(monitor.update(some)) == broken and monitor.summary().labelled == 1000


def test_the_promises_count_the_right_rows(deployed):
    model = deployed()
    results = model.results(3000, 5, **LIMITS)
    monitor = Monitor(model.bundle, label_column="label", **LIMITS)
    monitor.update(results)
    accepted = [r for r in results if not r["defer"]]
    of_b = [r for r in results if r["label"] == "b"]
    events = {each.what: each.events[0] for each in monitor.summary().subjects}
    for what, hits in {
        "coverage": [r["label"] not in r["set"] for r in results],
        "max-error": [r["label"] != r["prediction"] for r in accepted],
        "max-miss": [r["prediction"] != "b" and not r["defer"] for r in of_b],
        "max-novelty": [r["novelty"] > 0.98 for r in results],
    }.items():
        assert (sum(events[what].hits), sum(events[what].trials)) == (sum(hits), len(hits))


def test_alarms_on_the_rows_do_not_hide_a_broken_promise(deployed):
    model, options = deployed(), {"coverage": 0.9, "max_novelty": 0.98}
    results = model.results(3000, 5, foreign, **options)
    labels = [each["label"] if at % 4 else "a" for at, each in enumerate(results)]
    alarms = Monitor(model.bundle, **options).update(results, labels)
    assert whats(alarms) == {"novelty", "max-novelty", "coverage"}


def test_coverage_for_each_class_is_tested_for_each(deployed, copy_of):
    model = dataclasses.replace(deployed(), bundle=copy_of(deployed().bundle))
    calibrate(classes(1000, 3), model.bundle, method="softmax", sets="aps", per_class=True)
    results = model.results(2000, 5, coverage=0.9)
    assert Monitor(model.bundle, label_column="label", coverage=0.9).update(results) == []
    labels = ["c" if "c" not in r["set"] and r["row"] % 3 == 0 else r["label"] for r in results]
    alarms = Monitor(model.bundle, coverage=0.9).update(results, labels)
    assert "labelled rows of 'c'" in alarms[0].message


def test_the_frames_of_a_video_raise_no_alarm_until_the_scenes_change(deployed):
    model = deployed()
    usual, odd = model.results(400, 5), model.results(20, 6, foreign)
    frames = [result for result in usual + odd for _ in range(30)]
    whole, in_pieces = Monitor(model.bundle), Monitor(model.bundle)
    alarms = whole.update(frames)
    assert 12_000 < alarms[0].row < 12_400 and 32 <= whole.summary().stride <= 64
    pieces = np.array_split(np.array(frames), [1, 15, 16, 700, 1024, 5000])
    assert [each for piece in pieces for each in in_pieces.update(list(piece))] == alarms
    monitor = Monitor(model.bundle, every=30)
    assert monitor.update(frames[:45]) + monitor.update(frames[45:6000]) == []
    assert (monitor.rows, monitor.summary().watched, monitor.summary().stride) == (6000, 200, 1)


@pytest.mark.parametrize("hop", [32, 16, 8, 2])
def test_overlapping_windows_count_as_the_independent_ones_among_them(deployed, hop):
    model, noise = deployed(), np.random.default_rng(hop).normal(size=(8000 * hop + 32, 4))
    windows = np.lib.stride_tricks.sliding_window_view(noise, 32, 0)[::hop].sum(2) / 32**0.5
    # A row of the usual kind for each quantile of the windows' mean.
    usual = sorted(model.results(4000, 5), key=lambda each: each["novelty"])
    monitor = Monitor(model.bundle)
    assert monitor.update([usual[int(4000 * each)] for each in stats.norm.cdf(windows[:, 0])]) == []
    assert monitor.summary().stride <= 32 // hop


def test_a_fleet_is_watched_by_machine(deployed, tmp_path):
    model = deployed()
    fleet = [{"unit": f"pump {at % 40}"} | each for at, each in enumerate(model.results(8000, 5))]
    for at, odd in zip(range(4007, 8000, 40), model.results(100, 6, foreign), strict=True):
        fleet[at] = {"unit": "pump 7"} | odd
    settings = {"group_column": "unit", "state": tmp_path / "state"}
    first = Monitor(model.bundle, **settings)
    assert first.update(fleet[:4100]) == []
    first.save()
    alarms = Monitor(model.bundle, **settings).update(fleet[4100:])
    assert {each.machine for each in alarms} == {"pump 7"} and alarms[0].row < 4400
    assert "The novelty rose on 'pump 7'" in alarms[0].message
    assert alarms == Monitor(model.bundle, group_column="unit").update(fleet)
    with pytest.raises(RowError, match="names 'line', but the results have only 'unit'"):
        Monitor(model.bundle, group_column="line").update(fleet)


@pytest.mark.parametrize(
    "missing",
    [
        None,
        np.nan,
        np.float32("nan"),
        pandas.NA,
        pandas.NaT,
        np.ma.masked,
        " ",
        "NaN",
        "#N/A",
        "null",
    ],
    ids=repr,
)
def test_a_missing_label_is_no_mistake(deployed, missing):
    for model in (deployed(), deployed("numbers")):
        results, monitor = model.results(200, 5, coverage=0.9), Monitor(model.bundle, coverage=0.9)
        labels = [missing if each["row"] % 4 else each["label"] for each in results]
        assert monitor.update(results, labels) == [] and monitor.summary().labelled == 50


def test_sensitivity_trades_against_delay(deployed):
    model = deployed()
    results = model.results(1000, 6, lambda x: np.add(x, [0, 0, 1, 0]))
    rows = [Monitor(model.bundle, false_alarm_every=n).update(results)[0].row for n in (100, 10**9)]
    assert 2 * rows[0] < rows[1]


@pytest.mark.parametrize(
    ("name", "scored", "watched", "named"),
    [
        ("classes", {"method": "mc"}, {}, "method"),
        ("classes", {}, {"method": "mc"}, "method"),
        ("classes", {"coverage": 0.9}, {}, "coverage"),
        ("classes", {}, {"coverage": 0.9}, "coverage"),
        ("numbers", {"method": "gaussian"}, {}, "method"),
        ("text", {"early_exit": True}, {}, "early_exit"),
        ("text", {}, {"early_exit": True}, "early_exit"),
    ],
    ids=str,
)
def test_results_with_the_fields_of_other_options_are_refused(
    deployed, name, scored, watched, named
):
    model = deployed(name)
    monitor = Monitor(model.bundle, **watched)
    with pytest.raises(OptionError, match=rf"Row \d+ .* does not fit these options.*{named}"):
        monitor.update(model.results(300, 5, **scored))
    assert monitor.rows == 0


def test_results_of_another_model_are_refused(deployed):
    with pytest.raises(RowError, match="Row 1: this model has no label"):
        Monitor(deployed().bundle).update(deployed("text").results(5, 5))


def test_the_policy_is_that_of_the_results_and_other_versions_are_passed_over(deployed, copy_of):
    model = dataclasses.replace(deployed(), bundle=copy_of(deployed().bundle))
    calibrate(classes(1000, 3), model.bundle, method="softmax", max_error=0.2)
    earlier = model.results(300, 6, foreign)
    calibrate(classes(1500, 4), model.bundle)
    stated = model.results(2000, 5, method="mc", coverage=0.9, max_miss={"b": 0.1})
    monitor = Monitor(model.bundle)
    assert monitor.update(earlier + stated + model.results(300, 7)) == []
    summary = monitor.summary()
    assert (summary.rows, summary.watched, summary.other_versions) == (2600, 2300, 300)
    assert "max-miss" in whats(monitor.update(stated, ["b"] * 2000))
    with pytest.raises(OptionError, match=r"given with .*coverage=0.9.*Leave the options out"):
        Monitor(model.bundle, coverage=0.8).update(stated)


def test_scores_go_in_as_they_are(deployed):
    model = deployed()
    predictor, (rows, labels) = edgeuq.load(model.bundle), classes(60, 5)
    rows[7] = np.nan
    monitor = Monitor(model.bundle, method="mc", coverage=0.9)
    monitor.update(predictor.score(rows, method="mc", coverage=0.9, on_error="skip"), labels)
    monitor.update(predictor.score(rows[0], method="mc", coverage=0.9).records()[0])
    summary = monitor.summary()
    assert (summary.rows, summary.watched, summary.errors, summary.labelled) == (61, 60, 1, 59)
    with pytest.raises(OptionError, match="is not calibrated"):
        Monitor(model.bundle, method="mc").update(predictor.score(rows[0], method="mc", raw=True))
    with pytest.raises(RowError, match="60 labels for 1 results"):
        monitor.update(predictor.score(rows[0], method="mc", coverage=0.9), labels)


def test_novelty_that_is_fitted_later_is_watched(deployed, copy_of):
    model = dataclasses.replace(deployed(), bundle=copy_of(deployed().bundle))
    earlier = model.results(5, 5)
    fit_novelty(classes(500, 8)[0], model.bundle)
    monitor = Monitor(model.bundle)
    assert monitor.update(model.results(3000, 5)) == []
    assert whats(monitor.update(model.results(100, 6, foreign))) == {"novelty"}
    fit_novelty(classes(500, 8)[0], model.bundle, holdout=classes(2000, 2)[0])
    monitor = Monitor(model.bundle)
    assert monitor.update(model.results(3000, 5)) == []
    assert whats(monitor.update(model.results(50, 6, foreign))) == {"novelty"}
    with pytest.raises(OptionError, match="has no `novelty`, so it was scored before"):
        monitor.update([{k: v for k, v in earlier[0].items() if k != "novelty"}])


def test_a_bundle_without_a_reference_says_to_calibrate(deployed, tmp_path):
    with pytest.raises(BundleError, match=r"no reference.*edgeuq calibrate DATA"):
        Monitor(TEXT)
    with pytest.raises(OptionError, match=r"not calibrated.*--method mc --k 7"):
        Monitor(deployed().bundle, method="mc", k=7)
    # A reference that another calibration left behind must not stand in for it.
    old = open_bundle(TEXT)
    calibration = next(part for part in old.manifest.parts if part.fitted_to.get("k") == 20)

    def with_old(manifest):
        same = calibration.kind, calibration.fitted_to
        others = (part for part in manifest.parts if (part.kind, part.fitted_to) != same)
        return dataclasses.replace(manifest, parts=(*others, calibration))

    files, copy = {calibration.file: old.read(calibration.file)}, tmp_path / "old.edgeuq"
    update_bundle(open_bundle(deployed("text").bundle), files, with_old, output=copy)
    with pytest.raises(BundleError, match="no reference"):
        Monitor(copy, method=calibration.fitted_to["method"])


def test_the_reference_is_small(deployed):
    manifest = open_bundle(deployed("numbers").bundle).manifest
    sizes = [manifest.files[part.file].size for part in manifest.parts if part.kind == "reference"]
    assert len(sizes) == 3 and max(sizes) < 5000


def test_no_session_is_opened(deployed, monkeypatch):
    model = deployed()
    results = model.results(10, 5, **LIMITS)
    monkeypatch.setattr("onnxruntime.InferenceSession", None)
    assert Monitor(model.bundle, **LIMITS).update(results) == []


def test_the_summary_is_bounded(deployed):
    model = deployed()
    usual, odd = model.results(300, 5), model.results(12, 6, foreign)
    monitor = Monitor(model.bundle)
    monitor.update((usual + odd) * 120)
    summary = monitor.summary()
    assert summary.alarm_count >= 120 and len(summary.alarms) == 100
    assert summary.alarms[0].row < 312 and summary.alarms[-1].row > 119 * 312
    assert all(sum(e.trials) == 120 * 312 for each in summary.subjects for e in each.events)
    assert len(json.dumps(dataclasses.asdict(summary))) < 60_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "`every` is a whole number"),
        ({"false_alarm_every": 0.5}, "`false_alarm_every` is a whole number"),
        ({"covrage": 0.9}, "`covrage` is no option"),
        ({"label_column": "label"}, "tests the promises"),
        ({"method": "bbb"}, "has no method|not fitted"),
        ({"dropout_rate": 0.3}, "not calibrated|dropout off"),
        ({"early_exit": True}, "fit exits"),
    ],
)
def test_options_without_a_meaning_are_refused(deployed, options, message):
    with pytest.raises(OptionError, match=message):
        Monitor(deployed().bundle, **options)
