"""Each output kind's float32 nodes, against its float64 NumPy summary on hard samples."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from edgeuq.graph.edit import IR_VERSION, OPSET, Builder, prune
from edgeuq.pack.novelty import rank_of_log
from edgeuq.pack.tasks import NODES_OF_KIND
from edgeuq.pack.tasks.summary import FLOOR, DrawNodes, as_reported
from edgeuq.pack.terms import Term
from edgeuq.tasks import OUTPUT_KINDS
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.novelty import rank, rank_table
from edgeuq.uncertainty.summary import Draws, Output

CALIBRATORS = {
    "none": None,
    "temperature": np.array([[0], [0.6]]),
    "curve": np.array([[0, 1, 2.5], [0.3, 2.0, 0.8]]),
}
SPREAD = ("least_confidence", "entropy", "expected_entropy", "mutual_information")


def evaluate(samples, write):
    """The values of the terms that `write` makes of the samples."""
    source = ir.val("samples", ir.DataType.FLOAT, ["batch", *samples.shape[1:]])
    graph = ir.Graph([source], [], nodes=[], opset_imports={"": OPSET}, name="fields")
    terms = write(Term(Builder(graph), source))
    graph.outputs.extend(term.op("Identity").value for term in terms.values())
    prune(model := ir.Model(graph, ir_version=IR_VERSION))
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    return dict(zip(terms, map(np.squeeze, session.run(None, {"samples": samples})), strict=True))


def both(kind, samples, calibrator=None, names=(), covering=None, **output):
    samples = np.asarray(samples, np.float32)
    output = Output(kind=kind, width=samples.shape[2], **output)

    def fields(summary, read):
        covered = summary.covering(Cover(*covering)) if covering else {}
        return {name: read(name) for name in names} | covered

    def write(term):
        nodes = NODES_OF_KIND[kind](DrawNodes(term, term.part(1, 0, 1), {}), output, calibrator)
        return fields(nodes, nodes.field)

    summary = OUTPUT_KINDS[kind](Draws(samples, samples[:, 0]), output, np.empty(0), calibrator)
    return evaluate(samples, write), fields(summary, lambda name: getattr(summary, name))


def logits(rows=300, k=7, classes=5, largest=6, noise=0.5):
    rng = np.random.default_rng(0)
    scales = np.geomspace(0.01, largest, rows)[:, None, None]
    return scales * rng.normal(size=(rows, 1, classes)) + rng.normal(0, noise, (rows, k, classes))


def test_every_output_kind_can_be_packed():
    assert len({NODES_OF_KIND[kind] for kind in OUTPUT_KINDS}) == len(OUTPUT_KINDS)


@pytest.mark.parametrize("calibrator", CALIBRATORS)
@pytest.mark.parametrize("kind", ["logits", "dirichlet"])
def test_measures_keep_their_relative_precision(kind, calibrator):
    names = ("probabilities", "confidence", *SPREAD, "dropout_entropy", "pl_variance", "energy")
    found, expected = both(kind, logits(), CALIBRATORS[calibrator], names)
    for name in names:
        atol = 1e-6 if name == "energy" else 1e-14
        np.testing.assert_allclose(found[name], expected[name], 2e-4, atol, err_msg=name)


def test_samples_that_hardly_differ_keep_their_mutual_information():
    found, expected = both("logits", logits(largest=2, noise=1e-3), names=["mutual_information"])
    assert expected["mutual_information"].max() < 1e-6  # a float32 entropy's rounding
    np.testing.assert_allclose(*(each["mutual_information"] for each in (found, expected)), 2e-3)


@pytest.mark.parametrize("kind", ["logits", "dirichlet"])
@pytest.mark.parametrize("slope", [1.0, 20.0])
def test_confident_rows_never_tie(kind, slope):
    gaps = np.geomspace(5, 5000, 400)[:, None, None]
    samples = np.array([[3, 0, 0], [3, -0.5, 1]]) - gaps * [0, 1, 1]
    found, expected = both(kind, samples, np.array([[0], [slope]]), SPREAD)
    for name in SPREAD:
        assert found[name].min() > np.finfo(np.float32).tiny, name
        assert (np.diff(found[name]) < 0).all(), name
    known = expected["least_confidence"] > 1e-300
    reported = list(map(as_reported, expected["least_confidence"][known]))
    assert min(reported) < FLOOR / 100
    np.testing.assert_allclose(found["least_confidence"][known], reported, 1e-4)


def test_the_widest_logits_give_finite_fields():
    found, _ = both("logits", [[[3e38, -3e38]], [[0, 1e9]]], names=("probabilities", *SPREAD))
    assert found.pop("probabilities").tolist() == [[1, 0], [0, 1]]
    assert all((values < FLOOR).all() for values in found.values())


@pytest.mark.parametrize("keep_top", [False, True])
@pytest.mark.parametrize("rule", ["lac", "aps"])
@pytest.mark.parametrize("limits", [1e-10, 0.3, 1 - 1e-10, np.array([0, 0.4, 0.9, np.inf, 0.99])])
def test_sets_are_the_same_with_tied_classes_and_extreme_limits(limits, rule, keep_top):
    samples = logits(largest=40)
    samples[::2, :, 2] = samples[::2, :, 4] = samples[::2, :, 1]
    found, expected = both("logits", samples, covering=(limits, rule, keep_top))
    assert 0 < expected["set"].mean() < 1
    np.testing.assert_array_equal(found["set"], expected["set"])


@pytest.mark.parametrize("calibrator", [None, np.array([2.5])])
@pytest.mark.parametrize(
    ("kind", "levels", "width"),
    [("value", (), 1), ("gaussian", (), 2), ("quantiles", (0.1, 0.4, 0.8), 3)],
)
def test_regression_spreads_survive_a_large_target_mean(kind, levels, width, calibrator):
    samples = logits(classes=width, largest=40 if kind == "gaussian" else 3, noise=0.1)
    samples[0] = 1.1  # no spread at all
    names = ["prediction", "std", "aleatoric_std", "epistemic_std", *(f"q{q}" for q in levels)]
    scaling = {"target_mean": 1e4, "target_std": 0.5, "levels": levels}
    found, expected = both(kind, samples, calibrator, names, (1.7, "lac", False), **scaling)
    for name, values in expected.items():
        atol = 1e-9 if name.endswith("std") else 5e-3
        np.testing.assert_allclose(found[name], values, 2e-5, atol, err_msg=name)


@pytest.mark.parametrize("logs", [(3.0, 0.01), (-100.0, 40.0), (1.0, 0.0)])
def test_ranks_are_the_same_for_close_tiny_and_equal_values(logs):
    reference, values = np.exp(np.random.default_rng(0).normal(*logs, (2, 500)))
    values = np.append(values, [1e-300, 1e30]) * 1.001
    table = rank_table(reference)
    given = np.log(values).astype(np.float32).reshape(-1, 1, 1)
    found = evaluate(given, lambda log: {"rank": rank_of_log(log, table)})["rank"]
    np.testing.assert_allclose(found, rank(values, table), atol=1e-4)
