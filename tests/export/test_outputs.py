"""What models return, and models that must not be exported."""

import numpy as np
import pytest
import torch
from torch import nn

import edgeuq
from edgeuq import EdgeuqError, EdgeuqWarning
from edgeuq.export import export
from tests.blobs import blobs
from tests.models import mlp, quiet_export

ROWS = blobs(7)[0]


class Ending(nn.Module):
    def __init__(self, ending, outputs=3):
        super().__init__()
        self.body, self.ending = mlp(outputs).eval(), ending

    def forward(self, x):
        return self.ending(self.body(x), x)


def logits_of(model):
    return model.body(torch.tensor(ROWS)).detach()


@pytest.mark.parametrize(
    "ending",
    [
        lambda z, x: z.softmax(1),
        lambda z, x: z.log_softmax(-1),
        lambda z, x: {"loss": z.sum(), "logits": z, "small": x[:, :2]},
    ],
    ids=["softmax", "log-softmax", "dict"],
)
def test_the_logits_are_recovered(ending, tmp_path):
    model = Ending(ending)
    scores = edgeuq.load(quiet_export(model, tmp_path / "m.edgeuq").path).score(ROWS)
    np.testing.assert_allclose(scores.samples[:, 0], logits_of(model), atol=1e-5)
    np.testing.assert_allclose(scores.energy, -logits_of(model).logsumexp(1), atol=1e-5)


def test_the_choice_from_a_tuple_is_said(tmp_path):
    model = Ending(lambda z, x: (x, z))
    with pytest.warns(EdgeuqWarning) as notes:
        result = export(model, tmp_path / "m.edgeuq")
    assert any("--model-output" in str(note.message) for note in notes)
    samples = edgeuq.load(result.path).score(ROWS).samples[:, 0]
    np.testing.assert_allclose(samples, logits_of(model), atol=1e-5)


def test_probabilities_computed_by_hand_are_not_softmaxed_again(tmp_path):
    model = Ending(lambda z, x: z.exp() / z.exp().sum(1, keepdim=True))
    bundle = edgeuq.load(quiet_export(model, tmp_path / "m.edgeuq").path)
    np.testing.assert_allclose(bundle.score(ROWS).probabilities, logits_of(model).softmax(1), 1e-5)
    with pytest.raises(EdgeuqError, match="no measure 'energy'"):
        bundle.score(ROWS, measure="energy")


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        (lambda z, x: z.squeeze(), "logits"),
        (lambda z, x: z.sigmoid(), "probabilities"),
        (lambda z, x: 1 / (1 + (-z).exp()), "probabilities"),
    ],
)
def test_one_sigmoid_output_gives_two_classes(ending, kind, tmp_path):
    model = Ending(ending, outputs=1)
    result = quiet_export(model, tmp_path / "m.edgeuq", output_kind=kind, labels=["no", "yes"])
    scores = edgeuq.load(result.path).score(ROWS)
    assert scores.labels == ("no", "yes")
    np.testing.assert_allclose(scores.probabilities[:, 1:], logits_of(model).sigmoid(), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Ending(lambda z, x: z, 1), {}, "--output-kind logits .* --output-kind value"),
        (Ending(lambda z, x: z.sigmoid()), {"output_kind": "logits"}, "multi-label"),
        (Ending(lambda z, x: z), {"output_kind": "probabilities"}, "logits, not probabilities"),
        (Ending(lambda z, x: z), {"output_kind": "gaussian"}, "3 values"),
        (Ending(lambda z, x: z), {"labels": ["a", "b"]}, "3 different names"),
        (Ending(lambda z, x: z[:, :, None] * x[:, None]), {}, "tagging, generation"),
        (Ending(lambda z, x: z - z.mean(0)), {}, "mixes the rows"),
        (Ending(lambda z, x: z + torch.rand_like(z)), {}, "failed its check"),
        (Ending(lambda z, x: z if x.sum() > 0 else -z), {}, "branch on a tensor's values"),
        (Ending(lambda z, x: z * 2 if len(x) == 1 else z), {}, "failed its check|other sizes"),
    ],
)
def test_a_model_that_would_be_misread_is_not_written(model, options, message, tmp_path):
    with pytest.raises(EdgeuqError, match=message):
        quiet_export(model, tmp_path / "m.edgeuq", **options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "floor",
    [lambda levels: levels.max() - 12, lambda levels: levels.mean() - 6],
    ids=["loudest", "mean"],
)
def test_a_floor_that_only_very_different_rows_reach_is_found(floor, tmp_path):
    class Floored(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.last = torch.nn.Linear(4, 3)

        def forward(self, rows):
            levels = (rows.square().mean(1, keepdim=True) + 1e-12).log()
            return self.last(torch.maximum(levels, floor(levels)).expand(-1, 4))

    with pytest.raises(EdgeuqError, match="mixes the rows"):
        export(Floored(), tmp_path / "m.edgeuq", example=torch.randn(20, 4))
