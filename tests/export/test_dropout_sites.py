"""The ways in which people write dropout."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import edgeuq
from edgeuq import EdgeuqError
from edgeuq.bundle import open_bundle
from tests.blobs import blobs
from tests.export.guarantees import check_guarantees, check_rows_are_independent
from tests.models import mlp, quiet_export, trained_mlp

ROWS = blobs(7)[0]


class Net(nn.Module):
    """Two linear layers, with `between(self, hidden)` between them."""

    def __init__(self, between, **modules):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(4, 16), nn.Linear(16, 3)
        self.between = between
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.last(self.between(self, self.first(x)))


def exported(model, tmp_path, rows=ROWS, **options):
    result = quiet_export(model, tmp_path / "m.edgeuq", **options)
    model.eval()
    check_guarantees(result.path, model, rows, lambda row: model(torch.tensor(row)[None]))
    return result


@pytest.mark.parametrize(
    "between",
    [
        lambda net, h: functional.dropout(h, 0.4, net.training),
        lambda net, h: functional.dropout(h, 0.4),
        lambda net, h: torch.dropout(h, 0.4, net.training),
    ],
    ids=["follows training", "stays on in eval", "torch.dropout"],
)
def test_functional_dropout_is_sampled(between, tmp_path):
    model = Net(between)
    result = quiet_export(model, tmp_path / "m.edgeuq")
    bundle = edgeuq.load(result.path)
    with torch.no_grad():
        hidden = model.first(torch.tensor(ROWS))
        variance = (hidden**2 @ model.last.weight.T**2 * 0.4 / 0.6).numpy()
        expected = model.last(hidden).numpy()
    assert result.sampled == ("dropout",)
    np.testing.assert_allclose(bundle.score(ROWS).samples[:, 0], expected, atol=1e-5)
    np.testing.assert_allclose(
        bundle.score(ROWS, method="mc", k=5000).samples.var(1), variance, 0.1
    )


def test_dropout_behind_if_training_is_reported(tmp_path):
    def between(net, h):
        return functional.dropout(net.drop(h), 0.2) if net.training else h

    result = exported(Net(between, drop=nn.Dropout(0.5)), tmp_path)
    assert result.sampled == ()
    assert result.frozen.keys() == {"drop", "dropout"}
    assert all("not found in the graph" in reason for reason in result.frozen.values())


def test_a_model_in_train_mode_with_batch_norm_comes_back_unchanged(tmp_path):
    model = Net(lambda n, h: n.drop(n.norm(h)), norm=nn.BatchNorm1d(16), drop=nn.Dropout(0.2))
    model(torch.tensor(ROWS) * 3 + 1)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = quiet_export(model, tmp_path / "m.edgeuq")
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    model.eval()
    check_guarantees(result.path, model, ROWS, lambda row: model(torch.tensor(row)[None]))


def siblings():
    def part():
        return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Dropout(0.25))

    def between(net, h):
        return net.twice(net.twice(net.left(h) + net.right(h)).tanh())

    return Net(between, left=part(), right=part(), twice=nn.Dropout(0.5))


@pytest.mark.parametrize(
    ("sample", "sampled"),
    [
        ("head", ("twice#2",)),
        ("all", ("left.2", "right.2", "twice", "twice#2")),
        ("right.2, twice", ("right.2", "twice", "twice#2")),
    ],
)
def test_every_site_is_listed_and_each_call_has_its_own_mask(sample, sampled, tmp_path):
    result = exported(siblings(), tmp_path, sample=sample)
    assert result.sampled == sampled
    assert {*result.sampled, *result.frozen} == {"left.2", "right.2", "twice", "twice#2"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample": "drop"}, r"'drop'.*some of: 4\."),
        ({"sample": "blocks:2"}, "repeated blocks"),
        ({"add_dropout": 0.1}, "already have dropout"),
    ],
)
def test_a_choice_that_samples_nothing_is_refused(options, message, tmp_path):
    with pytest.raises(EdgeuqError, match=message):
        quiet_export(mlp(), tmp_path / "m.edgeuq", **options)


def test_dropout2d_drops_whole_channels(tmp_path):
    model = nn.Sequential(nn.Dropout2d(0.5), nn.Flatten())
    ones = np.ones((2, 8, 4, 4), np.float32)
    result = quiet_export(model, tmp_path / "m.edgeuq", example=ones)
    samples = edgeuq.load(result.path).score(ones, method="mc", k=10).samples.reshape(2, 10, 8, 16)
    assert (samples == samples[..., :1]).all()
    assert ((samples[..., 0] == 0).sum(axis=1) == 5).all()
    assert set(np.unique(samples)) == {0, 2}


def test_dropout_in_place_leaves_the_features_alone(tmp_path):
    model = Net(lambda net, h: net.drop(h), drop=nn.Dropout(0.5, inplace=True))
    bundle = edgeuq.load(exported(model, tmp_path).path, max_batch_tokens=1)
    first, again = (bundle.score(ROWS, method="mc", k=1000).samples for _ in range(2))
    np.testing.assert_array_equal(first, again)
    np.testing.assert_allclose(first.mean(1), bundle.score(ROWS).samples[:, 0], atol=1e-5)


def test_a_skip_connection_crosses_the_split(tmp_path):
    model = Net(lambda net, h: h + net.drop(h) * h.tanh(), drop=nn.Dropout(0.3))
    result = exported(model, tmp_path)
    assert len(open_bundle(result.path).manifest.heads["mc"].graphs[0].inputs) == 2


def test_dropout_on_the_input_needs_no_encoder(tmp_path):
    assert exported(nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 3)), tmp_path).sampled == ("0",)


def test_dropout_that_cannot_be_sampled_is_frozen(tmp_path):
    def between(net, h):
        sequence = net.lstm(h.reshape(-1, 4, 4).transpose(0, 1))[0]
        return net.alpha(net.layer(sequence)[-2:].transpose(0, 1).flatten(1))

    model = Net(
        between,
        lstm=nn.LSTM(4, 8, 2, dropout=0.5),
        layer=nn.TransformerEncoderLayer(8, 2, 8, dropout=0.2),
        alpha=nn.AlphaDropout(0.1),
    ).eval()
    result = quiet_export(model, tmp_path / "m.edgeuq", sample="all")
    assert result.sampled == ("layer.dropout1", "layer.dropout", "layer.dropout2")
    assert result.frozen == {
        "alpha": "alpha dropout is not sampled",
        "lstm": "inside a recurrent layer",
        "layer.self_attn": "inside MultiheadAttention",
    }
    expected = model(torch.tensor(ROWS)).detach()
    np.testing.assert_allclose(
        edgeuq.load(result.path).score(ROWS).samples[:, 0], expected, atol=1e-5
    )
    check_rows_are_independent(result.path, ROWS, "mc")


@pytest.mark.parametrize("rate", [None, 0.6])
def test_samples_have_the_mean_and_variance_of_pytorch_dropout(mlp_bundle, rate):
    model, k = trained_mlp().train(), 10_000
    model[4].p = rate or model[4].p
    ours = edgeuq.load(mlp_bundle).score(ROWS, method="mc", k=k, dropout_rate=rate).samples
    with torch.no_grad():
        theirs = model(torch.tensor(ROWS)[:, None].expand(-1, k, -1)).numpy()
    assert (np.abs(ours.mean(1) - theirs.mean(1)) < 4 * theirs.std(1) / np.sqrt(k)).all()
    np.testing.assert_allclose(ours.var(1), theirs.var(1), rtol=0.1)
