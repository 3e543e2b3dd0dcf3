import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

import edgeuq
from edgeuq import EdgeuqError, EdgeuqWarning
from edgeuq.bench import bench, read_results
from edgeuq.bench.advice import pick
from edgeuq.calibration import calibrate
from edgeuq.runtime.engine import Engine

pytestmark = pytest.mark.usefixtures("hurried")


def test_raw_figures_equal_those_of_the_known_weights(fitted):
    workshop, _, results = fitted
    rows, labels = workshop.rows(500, 3)
    probabilities = softmax(workshop.logits(rows), axis=1)
    predicted, doubt = probabilities.argmax(axis=1), 1 - probabilities.max(axis=1)
    novel = 1 - softmax(workshop.logits(10 * workshop.rows(100, 4)[0]), axis=1).max(axis=1)
    raw = results.runs[0].methods[0].raw
    measure = raw.measures["least_confidence"]
    expected = {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
        "nll": metrics.log_loss(labels, probabilities),
        "brier": metrics.brier_score_loss(labels, probabilities),
        "error_auroc": metrics.roc_auc_score(predicted != labels, doubt),
        "ood_auroc": metrics.roc_auc_score(np.arange(600) >= 500, np.r_[doubt, novel]),
    }
    for name, value in expected.items():
        found = (raw.metrics | measure.metrics)[name]
        assert found.value == pytest.approx(value, abs=1e-4), name
        assert found.low < found.value < found.high
    surest = np.argsort(doubt)
    assert [point.y for point in measure.curves["holdout_accuracy"]] == pytest.approx(
        [(predicted == labels)[surest[:kept]].mean() for kept in (450, 400, 350, 300)]
    )
    assert [raw.labels[name].rows for name in workshop.labels] == np.bincount(labels).tolist()


def test_decisions_equal_those_that_scoring_gives(fitted):
    workshop, bundle, results = fitted
    rows, labels = workshop.rows(500, 3)
    scores = edgeuq.load(bundle).score(rows, method="mc", coverage=0.95, max_error=0.3)
    wrong = scores.probabilities.argmax(axis=1) != labels
    found = results.runs[0].methods[1].calibrated.metrics
    assert found["coverage"].value == scores.set[np.arange(500), labels].mean()
    assert found["set_size"].value == scores.set.sum(axis=1).mean()
    assert found["accepted"].value == (~scores.defer).mean()
    assert found["accepted_error"].value == wrong[~scores.defer].mean()


def test_the_file_holds_the_one_recommendation(fitted):
    (found,) = fitted[2].recommendations
    assert (found.chosen.method, found.metric, found.device) == ("softmax", "deferred", "cpu")
    assert found.best.figure.value <= found.chosen.figure.value <= found.best.figure.value + 0.05


def test_the_file_holds_the_results_and_no_paths(fitted):
    workshop, _, results = fitted
    assert read_results(workshop.folder / "results.json") == results
    assert workshop.folder.name not in (workshop.folder / "results.json").read_text()
    assert results.runs[0].provider == "CPUExecutionProvider"


def test_quality_takes_one_encoder_pass_in_pieces_of_any_size(workshop, monkeypatch):
    bundle, data = workshop.bundle("m.edgeuq"), workshop.file("d.csv", *workshop.rows(60, 0))
    whole = bench(data, bundle, k=[5, 9]).runs[0].methods
    monkeypatch.setattr("edgeuq.runtime.plan._SAMPLE_VALUES", 500)
    shared, draw = [], Engine.draw

    def counting(engine, prepared, methods, *more):
        shared.extend([prepared.count] * (len(methods) == 3))
        return draw(engine, prepared, methods, *more)

    monkeypatch.setattr(Engine, "draw", counting)
    pieces = bench(data, bundle, k=[5, 9]).runs[0].methods
    assert [method.name for method in pieces] == ["softmax", "mc K=5", "mc K=9"]
    assert sum(shared) == 60 and max(shared) < 10
    for one, other in zip(whole, pieces, strict=True):
        assert one.raw.metrics["nll"].value == pytest.approx(other.raw.metrics["nll"].value)


def test_a_worse_bundle_of_the_same_name_is_told_apart_and_not_chosen(workshop):
    guesses = np.random.default_rng(5).normal(size=(16, 3)).astype(np.float32)
    bundles = [workshop.bundle("a/m.edgeuq", guesses, dropout=False), workshop.bundle("b/m.edgeuq")]
    with pytest.warns(EdgeuqWarning, match="m.edgeuq has no method mc"):
        results = bench(workshop.file("d.csv", *workshop.rows(300, 0)), bundles, method="mc")
    assert [run.bundle for run in results.runs] == ["m.edgeuq", "m.edgeuq (2)"]
    assert pick(results).run.bundle == "m.edgeuq (2)"


def test_calibration_rows_are_noticed(fitted):
    workshop, bundle, _ = fitted
    rows, labels = workshop.rows(1000, 2)
    data = workshop.file("seen.csv", rows[:40], labels[:40])
    with pytest.warns(EdgeuqWarning, match="40 of the 40 rows of seen.csv were used to calibrate"):
        bench(data, bundle, method="softmax", max_error=0.3)


def test_a_level_that_the_calibration_cannot_support_is_left_out(workshop):
    bundle = workshop.bundle("m.edgeuq", dropout=False)
    calibrate(workshop.file("c.csv", *workshop.rows(200, 1)), bundle)
    with pytest.warns(EdgeuqWarning, match="Leaving out sets"):
        data = workshop.file("d.csv", *workshop.rows(50, 0))
        results = bench(data, bundle, coverage=0.999, max_error=0.5)
    found = results.runs[0].methods[0].calibrated.metrics
    assert "accepted" in found and "coverage" not in found


@pytest.mark.parametrize("given", [True, False])
def test_without_labels_there_is_latency_alone(workshop, given):
    data = workshop.file("d.csv", workshop.rows(9, 0)[0]) if given else None
    results = bench(data, workshop.bundle("m.edgeuq"))
    assert (results.data is not None) == given and not results.recommendations
    assert [(m.raw, m.latency.timings) for m in results.runs[0].methods] == [(None, 20)] * 2


def test_regression_gets_rmse(workshop):
    rows, _ = workshop.rows(50, 0)
    data = workshop.file("d.csv", rows, workshop.logits(rows)[:, 0] + 0.5)
    quality = bench(data, workshop.regressor("m.edgeuq")).runs[0].methods[0].raw
    assert quality.metrics["rmse"].value == pytest.approx(0.5, abs=1e-4)


def test_one_row_with_no_error_gives_only_what_is_defined(workshop):
    rows, _ = workshop.rows(1, 0)
    data = workshop.file("d.csv", rows, workshop.logits(rows).argmax(axis=1))
    results = bench(data, workshop.bundle("m.edgeuq"), output=workshop.folder / "r.json")
    assert "error_auroc" not in results.runs[0].methods[0].raw.measures["entropy"].metrics
    assert not results.recommendations


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": None, "ood": "d.csv"}, "Give DATA too"),
        ({"output": "d.csv"}, "would destroy an input"),
        ({"output": "nowhere/r.json"}, "a folder that exists"),
        ({"method": "bayes"}, "no method 'bayes'"),
        ({"method": "plain", "dropout_rate": 0.3}, "Leave out `dropout_rate`"),
        ({"device": ["cpu", "abacus"]}, "Unknown device"),
        ({"k": 0}, "number of samples"),
        ({"bundle": ["m.edgeuq", "value.edgeuq"]}, "differ in their task"),
    ],
)
def test_bad_requests_are_refused(workshop, monkeypatch, arguments, message):
    monkeypatch.chdir(workshop.folder)
    workshop.regressor("value.edgeuq")
    workshop.file("d.csv", *workshop.rows(9, 0))
    with pytest.raises(EdgeuqError, match=message):
        bench(**{"data": "d.csv", "bundle": workshop.bundle("m.edgeuq")} | arguments)
