"""Models that give a Dirichlet, a Gaussian or quantiles."""

import numpy as np
import pytest
import torch
from torch import nn

import edgeuq
from edgeuq import EdgeuqError
from tests.blobs import blobs
from tests.models import mlp, quiet_export

ROWS = blobs(7)[0]
TARGET = {"target_mean": 100.0, "target_std": 10.0}


class Giving(nn.Module):
    def __init__(self, outputs, form):
        super().__init__()
        self.body, self.form = mlp(outputs).eval(), form

    def forward(self, x):
        return self.form(self.body(x))

    def raw(self):
        return self.body(torch.tensor(ROWS)).detach().numpy()


def exported(model, kind, folder, **options):
    return edgeuq.load(quiet_export(model, folder / "m.edgeuq", output_kind=kind, **options).path)


@pytest.mark.parametrize(
    ("kind", "form", "named"),
    [
        ("gaussian", lambda z: (z[:, 0], z[:, 1].exp()), None),
        ("gaussian:log-variance", lambda z: z, None),
        ("gaussian:std", lambda z: {"sd": (z[:, 1:] / 2).exp(), "mu": z[:, :1]}, "mu,sd"),
    ],
)
def test_every_form_of_a_gaussian_gives_the_same_std(kind, form, named, tmp_path):
    model = Giving(2, form)
    bundle = exported(model, kind, tmp_path, preprocess=TARGET, model_output=named)
    scores, (mean, log_variance) = bundle.score(ROWS), model.raw().T
    np.testing.assert_allclose(scores.prediction, 100 + 10 * mean, rtol=1e-6)
    np.testing.assert_allclose(scores.std, 10 * np.exp(log_variance / 2), rtol=1e-5)
    assert (bundle.score(ROWS, method="mc").epistemic_std > 0).all()


def test_an_onnx_model_may_give_its_mean_and_variance_apart(tmp_path):
    model = Giving(2, lambda z: (z[:, 0], z[:, 1].exp())).eval()
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(model, (torch.tensor(ROWS),), tmp_path / "m.onnx", dynamic_shapes=shapes)
    scores = exported(tmp_path / "m.onnx", "gaussian", tmp_path).score(ROWS)
    np.testing.assert_allclose(scores.std, np.exp(model.raw()[:, 1] / 2), rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "form"),
    [("dirichlet", torch.exp), ("dirichlet:evidence", lambda z: z.exp() - 1)],
)
def test_every_form_of_a_dirichlet_gives_the_same_concentrations(kind, form, tmp_path):
    model = Giving(3, lambda z: form(z + 2))
    scores = exported(model, kind, tmp_path).score(ROWS)
    dirichlet = torch.distributions.Dirichlet(torch.tensor(model.raw() + 2).exp())
    np.testing.assert_allclose(np.exp(scores.samples[:, 0]), dirichlet.concentration, rtol=1e-5)
    np.testing.assert_allclose(scores.probabilities, dirichlet.mean, atol=1e-6)


def test_quantiles_never_cross(tmp_path):
    model = Giving(3, lambda z: z)
    assert (np.diff(model.raw()) < 0).any()
    fields = exported(model, "quantiles:0.5,0.1,0.9", tmp_path).score(ROWS).fields()
    found = np.column_stack([fields[name] for name in ("q0.1", "q0.5", "q0.9")])
    np.testing.assert_allclose(found, np.sort(model.raw()), atol=1e-6)
    np.testing.assert_allclose(fields["prediction"], fields["q0.5"])


@pytest.mark.parametrize(
    ("outputs", "kind", "message"),
    [
        (2, "gaussian", "gaussian:log-variance"),
        (3, "dirichlet", "dirichlet:log-concentration"),
        (3, "quantiles:0.1,0.9", "3 values a row"),
        (2, "quantiles:0.6,0.9", "both sides of 0.5"),
        (2, "gaussian:precision", "gaussian:std"),
    ],
)
def test_a_kind_that_does_not_fit_is_refused(outputs, kind, message, tmp_path):
    with pytest.raises(EdgeuqError, match=message):
        exported(Giving(outputs, lambda z: z - 1), kind, tmp_path)
