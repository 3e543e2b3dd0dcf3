"""The "What to do" with which the page and the terminal open."""

import dataclasses
import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import edgeuq
from edgeuq.bench import Estimate, bench, read_results
from edgeuq.bench.advice import action, pick
from edgeuq.bench.tables import deferral_table
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_novelty
from tests.skips import needs_openvino

pytestmark = pytest.mark.usefixtures("hurried")
RELEASED = Path(__file__).parents[1] / "released" / "format-1"


def only_action(results):
    found = action(results)
    return found, {fact.title: fact.verdict for fact in found.facts}


def with_method(run, name, change):
    methods = tuple(change(each) if each.name == name else each for each in run.methods)
    return dataclasses.replace(run, methods=methods)


def taking(milliseconds):
    def change(method):
        return dataclasses.replace(
            method, latency=dataclasses.replace(method.latency, mean_ms=milliseconds)
        )

    return change


def accepting(share, measure):
    def change(method):
        measures = dict(method.calibrated.measures)
        figures = measures[measure].metrics | {"accepted": Estimate(share, share, share)}
        measures[measure] = dataclasses.replace(measures[measure], metrics=figures)
        return dataclasses.replace(
            method, calibrated=dataclasses.replace(method.calibrated, measures=measures)
        )

    return change


@pytest.mark.parametrize("asked", [0.3, 0.01])
def test_its_command_defers_the_share_that_it_states(fitted, run_cli, monkeypatch, asked):
    workshop, bundle, _ = fitted
    results = bench(workshop.folder / "test.csv", bundle, method="softmax", max_error=asked)
    to_do, says = only_action(results)
    monkeypatch.chdir(workshop.folder)
    words = shlex.split(to_do.command.replace("INPUT", "test.csv"))
    scored = [json.loads(line) for line in run_cli(*words[1:]).stdout.splitlines()]
    accepted = np.array([not row["defer"] for row in scored])
    predicted = np.array([workshop.labels.index(row["prediction"]) for row in scored])
    wrong, limit = predicted != workshop.rows(500, 3)[1], float(words[-1])
    assert says == {
        "Method": "Calibrated softmax",
        "Promise": f"At most {limit:.0%} wrong",
        "Deferred": f"{1 - accepted.mean():.1%} of the rows",
    }
    note = to_do.facts[1].note
    assert (
        f"{wrong[accepted].mean():.1%} of the accepted were wrong, against {wrong.mean():.1%}"
        in note
    )
    assert not to_do.caution
    if asked == 0.3:
        assert limit == asked and "cannot support" not in note
    else:
        assert "cannot support 1%" in note
        assert "accepted" not in results.runs[0].methods[0].calibrated.metrics
        with pytest.raises(edgeuq.OptionError, match=f"nearest that they support is .*{limit}"):
            edgeuq.load(bundle).score(np.zeros((1, 4)), max_error=asked)


def test_it_takes_the_measure_that_defers_least_of_those_that_promise_as_much(fitted):
    results = fitted[2]

    def if_it_accepted_all(measure):
        run = with_method(results.runs[0], "softmax", accepting(1.0, measure))
        return dataclasses.replace(results, runs=(run,))

    by_entropy = if_it_accepted_all("entropy")
    assert action(by_entropy).command.endswith("--method softmax --measure entropy --max-error 0.3")
    table = deferral_table({"": by_entropy.runs[0]}, results.settings, [pick(by_entropy)])
    assert {row[0]: row[2].value for row in table.groups[""]}["softmax by entropy"] == "0.0%"
    assert "novelty" not in action(if_it_accepted_all("novelty")).command


def test_a_slower_method_is_advised_only_where_it_saves_over_five_points(fitted):
    results = fitted[2]
    run = with_method(with_method(results.runs[0], "softmax", taking(1)), "mc K=20", taking(2))
    accepted = 1 - pick(dataclasses.replace(results, runs=(run,))).deferring.deferred.value
    for gain, advised in ((0.04, "softmax"), (0.07, "mc")):
        better = with_method(run, "mc K=20", accepting(accepted + gain, "least_confidence"))
        assert pick(dataclasses.replace(results, runs=(better,))).method.method == advised


def test_it_names_the_fastest_device(fitted):
    results, on_cpu = fitted[2], with_method(fitted[2].runs[0], "softmax", taking(10))
    for milliseconds, is_named in ((2, True), (9.5, False), (30, False)):
        other = dataclasses.replace(
            with_method(on_cpu, "softmax", taking(milliseconds)), device="cuda"
        )
        both = dataclasses.replace(results, runs=(on_cpu, other))
        assert ("--device cuda" in action(both).command) == is_named


def test_every_device_that_works_is_tried(workshop, monkeypatch):
    needs_openvino()
    monkeypatch.setattr("edgeuq.bench.pipeline.devices", edgeuq.devices)
    results = bench(None, workshop.bundle("m.edgeuq"), method="softmax")
    assert [run.device for run in results.runs][:2] == ["cpu", "openvino"]
    assert only_action(results)[1]["Method"] == f"softmax on {pick(results).run.device}"


def test_all_limits_are_judged_together_and_a_policy_needs_no_flag(fitted, run_cli, copy_of):
    workshop, bundle = fitted[0], copy_of(fitted[1])
    limits = {"max_error": 0.3, "max_miss": {"plain": 0.15}, "max_novelty": 0.95}
    rows, labels = workshop.rows(500, 3)
    data = workshop.folder / "test.csv"
    for has_policy in (False, True):
        if has_policy:
            calibrate(workshop.folder / "calibration.csv", bundle, **limits)
        results = bench(data, bundle, method="softmax", **({} if has_policy else limits))
        found, says = only_action(results)
        assert says["Promise"] == "At most 30% wrong, and at most 15% of plain missed"
        words = shlex.split(found.command.replace("INPUT", str(data)))
        scored = [json.loads(line) for line in run_cli(*words[1:]).stdout.splitlines()]
        assert says["Deferred"] == f"{np.mean([row['defer'] for row in scored]):.1%} of the rows"
        assert {row["defer_reason"] for row in scored} >= {"novel", "may-miss"}
        assert has_policy or "--max-miss plain=0.15 --max-novelty 0.95" in found.command
        assert not has_policy or "--measure" in words or len(words) == 5
    others = edgeuq.load(bundle).score(
        rows, policy=False, max_miss={"plain": 0.15}, max_novelty=0.95
    )
    missed = (~others.defer & (others.prediction != "plain"))[labels == 2].mean()
    assert results.runs[0].methods[0].calibrated.metrics["missed:plain"].value == missed


def test_rows_that_break_the_promise_are_pointed_out(fitted):
    rows, labels = fitted[0].rows(400, 3)
    labels[::2] = (labels[::2] + 1) % 3
    results = bench((rows, labels), fitted[1], method="softmax", max_error=0.3)
    assert "break the promise" in only_action(results)[0].caution


def test_without_a_calibration_it_says_how_to_get_one(workshop, run_cli, monkeypatch):
    monkeypatch.chdir(workshop.folder)
    bundle, data = workshop.bundle("m.edgeuq"), workshop.file("d.csv", *workshop.rows(300, 0))
    to_do, says = only_action(bench(data, bundle, k=5))
    assert says["Promise"] == "None until it is calibrated"
    assert run_cli(*shlex.split(to_do.command.replace("DATA", "d.csv"))[1:]).exit_code == 0
    assert "Deferred" in only_action(bench(workshop.rows(300, 1), bundle, k=5))[1]
    assert list(only_action(bench(None, bundle, method="softmax"))[1]) == ["Method"]


def test_a_novelty_fit_that_the_calibration_never_saw_promises_nothing(fitted, copy_of):
    workshop, bundle = fitted[0], copy_of(fitted[1])
    fit_novelty(workshop.rows(300, 7), bundle)
    results = bench(workshop.rows(50, 3), bundle, method="softmax", max_error=0.3)
    measures = results.runs[0].methods[0].calibrated.measures
    assert {name for name, each in measures.items() if "max_error" not in each.metrics} == {
        "novelty",
        "hybrid",
    }


def test_a_regression_promises_coverage_and_states_the_width(workshop):
    def noisy(count, seed, noise=0.3):
        rows, _ = workshop.rows(count, seed)
        return rows, workshop.logits(rows)[:, 0] + np.random.default_rng(9).normal(0, noise, count)

    calibrate(noisy(400, 1), bundle := workshop.regressor("m.edgeuq"), method="softmax")
    to_do, says = only_action(bench(noisy(200, 2), bundle, method="softmax", coverage=0.9))
    scores = edgeuq.load(bundle).score(noisy(200, 2)[0], coverage=0.9)
    assert says["Promise"] == "90% of intervals hold the target" and not to_do.caution
    assert says["Mean width"] == f"{np.mean(scores.upper - scores.lower):.3f}"
    assert to_do.command.endswith("--method softmax --coverage 0.9")
    assert "fall short" in only_action(bench(noisy(200, 2, 1), bundle, method="softmax"))[0].caution
    with pytest.warns(edgeuq.EdgeuqWarning, match="Leaving out intervals"):
        beyond = bench(noisy(50, 2), bundle, method="softmax", coverage=0.999)
    assert only_action(beyond)[1]["Promise"] == "None at this level"


def test_a_file_of_the_first_release_gives_the_promise_that_it_judged(fitted, tmp_path):
    refused = read_results(RELEASED / "text-results.json")
    assert only_action(refused)[1]["Promise"] == "None at this level"

    stored = json.loads((fitted[0].folder / "results.json").read_text())
    for method in stored["runs"][0]["methods"]:
        for measure in method["calibrated"]["measures"].values():
            for name in ("max_error", "accepted", "accepted_error"):  # which that release lacked
                del measure["metrics"][name]
    (tmp_path / "earlier.json").write_text(json.dumps(stored | {"format_version": 1}))
    says = only_action(read_results(tmp_path / "earlier.json"))[1]
    accepted = fitted[2].runs[0].methods[0].calibrated.metrics["accepted"].value
    assert (says["Promise"], says["Deferred"]) == (
        "At most 30% wrong",
        f"{1 - accepted:.1%} of the rows",
    )
