"""Fitted regression heads, on one feature with a gap and with noise that varies."""

import json
import shutil

import numpy as np
import pytest
import torch

import edgeuq
from edgeuq import EdgeuqError
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_head

METHODS = ("ensemble", "laplace", "bbb", "gaussian", "quantile")


def noise_at(x):
    return np.where(x < 0, 1.0, 4.0)


def make_rows(count, seed, swing=10):
    random = np.random.default_rng(seed)
    x = random.uniform(2, 4, count) * random.choice([-1, 1], count)
    return x[:, None], 100 + swing * np.sin(x) + random.normal(0, noise_at(x))


def write_rows(path, count, seed):
    np.savetxt(
        path, np.column_stack(make_rows(count, seed)), "%f", ",", header="x,target", comments=""
    )
    return path


def smooth_steps():
    """Its features span the range evenly. Its last layer is untrained, for the heads to replace."""
    torch.manual_seed(0)
    steps = torch.nn.Linear(1, 24)
    steps.weight.data, steps.bias.data = torch.ones(24, 1), torch.linspace(-7, 7, 24)
    model = torch.nn.Sequential(steps, torch.nn.Tanh(), torch.nn.Linear(24, 1))
    return {"source": model, "output_kind": "value"}


@pytest.fixture(scope="module")
def fitted(export_once, tmp_path_factory):
    folder = tmp_path_factory.mktemp("regression")
    bundle = shutil.copytree(export_once("steps", smooth_steps), folder / "steps.edgeuq")
    for method in METHODS:
        fit_head(method, write_rows(folder / "train.csv", 600, 0), bundle)
    calibrate(write_rows(folder / "validation.csv", 1000, 1), bundle)
    return bundle


@pytest.mark.parametrize("method", ["ensemble", "laplace", "bbb"])
def test_epistemic_std_rises_in_the_gap_and_outside(fitted, method):
    x = np.array([[-3], [3], [0], [-7], [7]])
    spread = edgeuq.load(fitted).score(x, method=method, raw=True).epistemic_std
    assert spread[2:].min() > 3 * spread[:2].max()


@pytest.mark.parametrize("method", ["ensemble", "gaussian", "quantile"])
def test_aleatoric_std_follows_the_noise(fitted, method):
    x = np.array([-3.5, -3, -2.5, 2.5, 3, 3.5])
    scores = edgeuq.load(fitted).score(x[:, None], method=method, raw=True)
    np.testing.assert_allclose(scores.aleatoric_std, noise_at(x), rtol=0.25)
    np.testing.assert_allclose(scores.prediction, 100 + 10 * np.sin(x), atol=1)


@pytest.mark.parametrize("method", ["gaussian", "quantile"])
def test_noise_is_learnt_where_it_is_a_thousandth_of_the_targets_range(
    export_once, tmp_path, method
):
    bundle, x = tmp_path / "new.edgeuq", np.array([-3.5, -3, -2.5, 2.5, 3, 3.5])
    rows = make_rows(600, 0, swing=1000)
    fit_head(method, rows, export_once("steps", smooth_steps), output=bundle)
    scores = edgeuq.load(bundle).score(x[:, None], method=method)
    np.testing.assert_allclose(scores.aleatoric_std, noise_at(x), rtol=0.45)


@pytest.mark.parametrize("method", ["softmax", *METHODS])
def test_intervals_cover(fitted, method):
    rows, targets = make_rows(5000, 2)
    scores = edgeuq.load(fitted).score(rows, method=method, coverage=0.9)
    covered = (scores.lower <= targets) & (targets <= scores.upper)
    assert covered.mean() == pytest.approx(0.9, abs=0.04)  # three standard deviations


def test_a_plain_value_has_a_std_only_once_calibrated(fitted):
    model, rows = edgeuq.load(fitted), make_rows(3, 2)[0]
    assert list(model.score(rows, raw=True).fields()) == ["prediction"]
    assert np.ptp(model.score(rows).std) == 0 < model.score(rows).std[0]
    with pytest.raises(EdgeuqError, match="edgeuq calibrate"):
        model.score(rows, raw=True, measure="std")
    with pytest.raises(EdgeuqError, match="predicts a number"):
        model.score(rows, max_error=0.1)


@pytest.mark.parametrize(
    ("arguments", "fields"),
    [
        (("quantile", "--levels", "0.75,0.25"), {"q0.25", "q0.75"}),
        (("ensemble", "--members", 2, "--output-kind", "quantiles"), {"q0.5", "epistemic_std"}),
        (("ensemble", "--members", 2, "--output-kind", "value"), {"epistemic_std"}),
    ],
)
def test_the_command_chooses_the_output(export_once, run_cli, tmp_path, arguments, fields):
    data, bundle = write_rows(tmp_path / "rows.csv", 100, 3), export_once("steps", smooth_steps)
    assert run_cli("fit", *arguments, data, "-b", bundle, "-o", "new.edgeuq").exit_code == 0
    first = json.loads(run_cli("score", data, "--method", arguments[0]).stdout.splitlines()[0])
    assert fields <= first.keys() and 85 < first["prediction"] < 115
