"""A multi-label model, from its export through every command."""

import csv
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from sklearn import metrics
from torchmetrics.functional.classification import binary_calibration_error

import edgeuq
from edgeuq import OptionError
from edgeuq.bench import evaluate
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_exits, fit_head, fit_novelty
from edgeuq.pack import pack
from tests.blobs import EXAMPLE_TEXTS
from tests.models import quiet_export, transformer, word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
LABELS, FEATURES = ["hot", "loud", "worn"], list("pqrs")
WEIGHTS = np.array([[3, 0, 0], [0, 3, 1], [0, -1, 3], [1, 0, 0]], np.float32)


def faults(count, seed):
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((count, 4)).astype(np.float32)
    return rows, rows @ WEIGHTS - 2 + rng.logistic(size=(count, 3)) > 0


def save_onnx(path, *ending, scale=2.0):
    """Twice as sure as it should be, through a hidden layer with dropout."""
    steps = [("MatMul", "first"), ("Relu",), ("Dropout", "rate"), ("Gemm", "last", "bias"), *ending]
    nodes = [
        onnx.helper.make_node(op, [f"v{at}", *others], [f"v{at + 1}"])
        for at, (op, *others) in enumerate(steps)
    ]
    sides = np.tile(np.hstack([np.eye(4), -np.eye(4)]), 8)
    weights = {
        "first": sides,
        "rate": 0.1,
        "last": sides.T @ WEIGHTS * scale / 8,
        "bias": [-2 * scale] * 3,
    }
    graph = onnx.helper.make_graph(
        nodes,
        "faults",
        [onnx.helper.make_tensor_value_info("v0", 1, ["batch", 4])],
        [onnx.helper.make_tensor_value_info(f"v{len(steps)}", 1, ["batch", 3])],
        [onnx.numpy_helper.from_array(np.array(v, np.float32), n) for n, v in weights.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 18)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def export_faults(folder, *ending, **options):
    source = save_onnx(folder / "faults.onnx", *ending)
    options |= {"labels": LABELS, "preprocess": {"features": FEATURES}}
    return quiet_export(source, folder / "faults.edgeuq", **options)


def save_rows(path, count, seed, form="joined"):
    rows, truth = faults(count, seed)
    lists = [[name for name, has in zip(LABELS, each, strict=True) if has] for each in truth]
    with path.open("w", newline="") as file:
        if form == "jsonl":
            for row, names in zip(rows.tolist(), lists, strict=True):
                print(
                    json.dumps(dict(zip(FEATURES, row, strict=True)) | {"labels": names}), file=file
                )
            return path
        cells = {
            "joined": [[";".join(names)] for names in lists],
            "listed": [[json.dumps(names)] for names in lists],
            "columns": truth[:, ::-1].astype(int).tolist(),
        }[form]
        header = FEATURES + (LABELS[::-1] if form == "columns" else ["labels"])
        csv.writer(file).writerows([header, *map(list.__add__, rows.tolist(), cells)])
    return path


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    bundle = export_faults(folder, ("Sigmoid",)).path
    train = save_rows(folder / "train.csv", 600, 1)
    fit_head("ensemble", train, bundle, members=3)
    fit_head("laplace", train, bundle)
    fit_novelty(train, bundle)
    calibrate(save_rows(folder / "validation.csv", 2000, 2), bundle)
    return bundle


def test_a_config_that_says_so_gives_pytorchs_sigmoid(tmp_path):
    model, tokenizer = (
        transformer("bert", problem_type="multi_label_classification"),
        word_tokenizer(),
    )
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "bert")
    result = quiet_export(tmp_path / "bert", tmp_path / "m.edgeuq")
    with torch.no_grad():
        expected = model(
            **tokenizer(EXAMPLE_TEXTS, return_tensors="pt", padding=True)
        ).logits.sigmoid()
    scores = edgeuq.load(result.path).score(EXAMPLE_TEXTS)
    np.testing.assert_allclose(scores.probabilities, expected, atol=1e-5)
    assert np.array_equal(scores.prediction, expected > 0.5)
    assert not any("one label" in line for line in result.assumed)


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        ([("Sigmoid",)], None),
        ([], "multi-label"),
        ([("Sigmoid",), ("Abs",)], "multi-label:probabilities"),
    ],
)
def test_each_form_of_output_gives_the_same_probabilities(ending, kind, tmp_path):
    rows = faults(50, 0)[0]
    scores = edgeuq.load(export_faults(tmp_path, *ending, output_kind=kind).path).score(rows)
    np.testing.assert_allclose(
        scores.probabilities, 1 / (1 + np.exp(4 - 2 * rows @ WEIGHTS)), atol=1e-5
    )


@pytest.mark.parametrize(
    ("ending", "kind", "remedy"),
    [
        ([("Softmax",)], "multi-label", "ends in a softmax"),
        ([("Sigmoid",)], "probabilities", 'output_kind="multi-label"'),
        ([("Sigmoid",), ("Abs",)], "multi-label", "multi-label:probabilities"),
        ([], "multi-label:probabilities", "not probabilities"),
    ],
)
def test_an_output_that_does_not_fit_its_kind_is_refused(ending, kind, remedy, tmp_path):
    with pytest.raises(OptionError, match=remedy):
        export_faults(tmp_path, *ending, output_kind=kind)


def test_a_source_that_does_not_say_is_told_what_was_assumed(run_cli, tmp_path):
    line = "one label a row; change that with --output-kind multi-label"
    assert line in run_cli("export", save_onnx(tmp_path / "m.onnx")).stdout
    assert line in run_cli("info").stdout
    assert line not in run_cli("export", "m.onnx", "--force", "--output-kind", "logits").stdout


def test_several_exported_models_are_an_ensemble(tmp_path):
    sources = [save_onnx(tmp_path / f"{scale}.onnx", ("Sigmoid",), scale=scale) for scale in (1, 3)]
    rows = faults(20, 0)[0]
    scores = edgeuq.load(quiet_export(sources, tmp_path / "e.edgeuq").path).score(
        rows, method="ensemble"
    )
    each = [1 / (1 + np.exp(scale * (2 - rows @ WEIGHTS))) for scale in (1, 3)]
    np.testing.assert_allclose(scores.probabilities, np.mean(each, axis=0), atol=1e-5)


def test_every_way_to_give_labels_calibrates_alike(bundle, tmp_path):
    rows, truth = faults(200, 3)
    given = [
        save_rows(tmp_path / f"{form}.csv", 200, 3, form)
        for form in ("joined", "listed", "columns")
    ]
    given += [
        save_rows(tmp_path / "rows.jsonl", 200, 3, "jsonl"),
        (rows, truth),
        (rows, truth * 1.0),
    ]
    given.append((rows, [np.array(LABELS)[each].tolist() for each in truth]))
    first, *others = (
        calibrate(each, bundle, method="softmax", output=tmp_path / f"{at}.edgeuq")[0]
        for at, each in enumerate(given)
    )
    assert not truth.any(axis=1).all() and first.after["NLL"] < first.before["NLL"]
    assert first.after["micro-F1"] == first.before["micro-F1"]
    assert all(each.after == pytest.approx(first.after) for each in others)


@pytest.mark.parametrize("method", ["softmax", "mc", "ensemble", "laplace"])
def test_each_method_keeps_its_promises_and_packs(method, bundle, tmp_path):
    (rows, truth), options = faults(4000, 4), {"method": method, "coverage": 0.9, "max_error": 0.25}
    scores = edgeuq.load(bundle).score(rows, **options)
    has = truth.any(axis=1)
    assert ((scores.set & truth).sum(1)[has] / truth.sum(1)[has]).mean() == pytest.approx(
        0.9, abs=0.03
    )
    assert 0.2 < scores.defer.mean() < 0.8
    assert (scores.prediction != truth).any(axis=1)[~scores.defer].mean() < 0.25
    session = onnxruntime.InferenceSession(pack(tmp_path / "m.onnx", bundle, **options).path)
    for (name, values), found in zip(
        scores.fields().items(), session.run(None, {"v0": rows}), strict=True
    ):
        if name == "defer_reason":
            values = np.where(scores.defer, 3, 0)
        assert found.shape == values.shape and (found.dtype == bool) == (values.dtype == bool)
        assert np.mean(np.abs(found * 1.0 - values) > 1e-4) < 0.002, name


def test_far_rows_are_novel(bundle):
    model, rows = edgeuq.load(bundle), faults(100, 5)[0]
    assert (
        np.median(model.score(rows).novelty) < 0.7 < 0.98 < np.median(model.score(8 * rows).novelty)
    )


def test_results_list_their_labels_in_every_format(bundle, run_cli):
    rows = "p,q,r,s\n3,3,-1,0\n-3,-3,-3,0\n"
    as_json, as_csv, table = (
        run_cli("score", "-b", bundle, "--format", form, input=rows).stdout.splitlines()
        for form in ("jsonl", "csv", "table")
    )
    assert [json.loads(line)["prediction"] for line in as_json] == [["hot", "loud"], []]
    assert list(json.loads(as_json[0])["probabilities"]) == LABELS
    assert [json.loads(row["prediction"]) for row in csv.DictReader(as_csv)] == [
        ["hot", "loud"],
        [],
    ]
    assert "{hot, loud}" in table[1] and "{}" in table[2]


def test_the_figures_match_references(bundle):
    rows, truth = faults(400, 6)
    scores = edgeuq.load(bundle).score(rows, raw=True)
    chances, quality = scores.probabilities, evaluate(scores, truth)
    expected = {
        "micro_f1": metrics.f1_score(truth, scores.prediction, average="micro"),
        "macro_f1": metrics.f1_score(truth, scores.prediction, average="macro"),
        "exact_match": metrics.accuracy_score(truth, scores.prediction),
        "nll": 3 * metrics.log_loss(truth.ravel(), chances.ravel()),
        "brier": 3 * metrics.brier_score_loss(truth.ravel(), chances.ravel()),
        "ece": binary_calibration_error(torch.tensor(chances), torch.tensor(truth), 15).item(),
    }
    assert {name: quality.metrics[name].value for name in expected} == pytest.approx(expected, 1e-4)
    sizes = [point.y for point in quality.curves["set_size"]]
    assert sizes == sorted(sizes) and quality.curves["set_size"][-1].x == pytest.approx(
        0.99, abs=0.005
    )


def test_the_bench_and_its_report(bundle, run_cli, tmp_path, hurried):
    data = save_rows(tmp_path / "test.csv", 300, 7, "columns")
    done = run_cli(
        "bench", data, "-b", bundle, "--method", "mc", "--max-error", 0.25, "-o", "r.json"
    )
    assert all(word in done.stdout for word in ("micro-F1", "macro-F1", "ECE", "set size"))
    assert run_cli("report", "r.json", "-o", "r.html").exit_code == 0
    assert "Set size against coverage" in (tmp_path / "r.html").read_text()


def test_what_has_no_meaning_is_refused_with_the_reason(bundle):
    rows = faults(100, 0)
    for attempt, reason in [
        (lambda: fit_head("prior", rows, bundle, ood=rows[0]), "several labels a row"),
        (lambda: fit_head("gaussian", rows, bundle), "several labels a row"),
        (lambda: fit_head("ensemble", rows, bundle, output_kind="dirichlet"), "never a Dirichlet"),
        (lambda: fit_exits(rows[0], bundle), "gives several labels a row"),
        (lambda: edgeuq.load(bundle).score(rows[0], method="prior"), "several labels a row"),
        (lambda: calibrate(rows, bundle, sets="aps"), "do not add up to 1"),
        (lambda: edgeuq.load(bundle).score(rows[0], measure="energy"), "no measure 'energy'"),
    ]:
        with pytest.raises(OptionError, match=reason):
            attempt()
