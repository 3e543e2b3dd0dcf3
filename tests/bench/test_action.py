"""The "What to do" with which the page and the terminal open."""

import dataclasses
import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import edgeuq
from edgeuq.bench import bench, read_results
from edgeuq.bench.advice import actions, picks
from edgeuq.bench.tables import deferral_table
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_novelty

pytestmark = pytest.mark.usefixtures("hurried")
RELEASED = Path(__file__).parents[1] / "released" / "format-1"


def only_action(results):
    (action,) = actions(results).values()
    return action, {fact.title: fact.verdict for fact in action.facts}


def recommending(results, **changes):
    """The same results, had another choice found errors best."""
    (found,) = (each for each in results.recommendations if each.purpose == "errors")
    chosen = dataclasses.replace(found.chosen, **changes)
    return dataclasses.replace(
        results, recommendations=(dataclasses.replace(found, chosen=chosen),)
    )


@pytest.mark.parametrize("asked", [0.3, 0.01])
def test_its_command_defers_the_share_that_it_states(fitted, run_cli, monkeypatch, asked):
    workshop, bundle, _ = fitted
    results = bench(workshop.folder / "test.csv", bundle, method="softmax", max_error=asked)
    action, says = only_action(results)
    monkeypatch.chdir(workshop.folder)
    words = shlex.split(action.command.replace("INPUT", "test.csv"))
    scored = [json.loads(line) for line in run_cli(*words[1:]).stdout.splitlines()]
    accepted = np.array([not row["defer"] for row in scored])
    predicted = np.array([workshop.labels.index(row["prediction"]) for row in scored])
    wrong, limit = predicted != workshop.rows(500, 3)[1], float(words[-1])
    assert says == {
        "Method": "Calibrated softmax",
        "Promise": f"At most {limit:.0%} wrong",
        "Deferred": f"{1 - accepted.mean():.1%} of the rows",
    }
    note = action.facts[1].note
    assert f"{wrong[accepted].mean():.1%} of them were wrong, against {wrong.mean():.1%}" in note
    assert not action.caution
    if asked == 0.3:
        assert limit == asked and "cannot support" not in note
    else:
        assert "cannot support 1%" in note
        assert "accepted" not in results.runs[0].methods[0].calibrated.metrics
        with pytest.raises(edgeuq.OptionError, match=f"nearest that they support is .*{limit}"):
            edgeuq.load(bundle).score(np.zeros((1, 4)), max_error=asked)


def test_it_follows_the_recommended_measure_unless_that_promises_less(fitted):
    workshop, bundle, results = fitted
    by_entropy = recommending(results, name="softmax", measure="entropy", calibrated=False)
    action, says = only_action(by_entropy)
    assert action.command.endswith("--method softmax --measure entropy --max-error 0.3")
    options = {"measure": "entropy", "max_error": 0.3}
    deferred = f"{edgeuq.load(bundle).score(workshop.rows(500, 3)[0], **options).defer.mean():.1%}"
    assert says["Deferred"] == f"{deferred} of the rows"
    table = deferral_table({"": results.runs[0]}, results.settings, picks(by_entropy).values())
    assert {row[0]: row[2].value for row in table.groups[""]}["softmax by entropy"] == deferred

    assert "--measure" not in only_action(recommending(results, measure="novelty"))[0].command


def test_the_command_names_a_device_where_that_matters(fitted):
    results = fitted[2]
    on_gpu = dataclasses.replace(results.runs[0], device="cuda")
    alone = dataclasses.replace(results, runs=(on_gpu,))
    assert "--device cuda" in only_action(alone)[0].command
    both = dataclasses.replace(results, runs=(*results.runs, on_gpu))
    assert actions(both)["cpu"] == actions(both)["cuda"] == only_action(results)[0]
    apart = actions(recommending(both, name="mc K=20"))
    assert "--k 20 --device cpu" in apart["cpu"].command
    assert "softmax --device cuda" in apart["cuda"].command


def test_rows_that_break_the_promise_are_pointed_out(fitted):
    rows, labels = fitted[0].rows(400, 3)
    labels[::2] = (labels[::2] + 1) % 3
    results = bench((rows, labels), fitted[1], method="softmax", max_error=0.3)
    assert "break the promise" in only_action(results)[0].caution


def test_without_a_calibration_it_says_how_to_get_one(workshop, run_cli, monkeypatch):
    monkeypatch.chdir(workshop.folder)
    bundle, data = workshop.bundle("m.edgeuq"), workshop.file("d.csv", *workshop.rows(300, 0))
    action, says = only_action(bench(data, bundle, k=5))
    assert says["Promise"] == "None until it is calibrated"
    assert run_cli(*shlex.split(action.command.replace("DATA", "d.csv"))[1:]).exit_code == 0
    assert "Deferred" in only_action(bench(workshop.rows(300, 1), bundle, k=5))[1]
    assert not actions(bench(None, bundle, method="softmax"))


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
    action, says = only_action(bench(noisy(200, 2), bundle, method="softmax", coverage=0.9))
    scores = edgeuq.load(bundle).score(noisy(200, 2)[0], coverage=0.9)
    assert says["Promise"] == "90% of intervals hold the target" and not action.caution
    assert says["Mean width"] == f"{np.mean(scores.upper - scores.lower):.3f}"
    assert action.command.endswith("--method softmax --coverage 0.9")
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
    assert actions(read_results(tmp_path / "earlier.json")) == actions(fitted[2])
