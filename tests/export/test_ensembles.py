"""Ensembles of whole models, against their PyTorch members."""

import copy

import numpy as np
import pytest
import torch

import edgeuq
from edgeuq import EdgeuqError
from edgeuq.bundle import open_bundle
from edgeuq.fit import fit_head
from edgeuq.runtime.devices.session import Session
from tests.blobs import blobs, sentences
from tests.models import mlp, quiet_export, transformer, word_tokenizer

ROWS = blobs(9)[0]


def nudged(model, part, seed):
    model = copy.deepcopy(model).eval()
    torch.manual_seed(seed)
    for parameter in part(model).parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model


@pytest.fixture(scope="module")
def members():
    """The third differs from the first only after the cut."""
    first = mlp().eval()
    return [first, nudged(first, lambda m: m, 1), nudged(first, lambda m: m[-1], 2)]


@pytest.fixture(scope="module")
def bundle(members, export_once):
    return export_once("ensemble", lambda: {"source": members})


def test_samples_and_measures_are_those_of_the_members(members, bundle):
    logits = torch.stack([member(torch.tensor(ROWS)) for member in members], 1).detach()
    each = torch.distributions.Categorical(logits=logits)
    mixed = torch.distributions.Categorical(each.probs.mean(1))
    model = edgeuq.load(bundle)
    scores = model.score(ROWS, method="ensemble")
    np.testing.assert_allclose(scores.samples, logits, atol=1e-5)
    np.testing.assert_allclose(scores.probabilities, mixed.probs, atol=1e-6)
    information = mixed.entropy() - each.entropy().mean(1)
    np.testing.assert_allclose(scores.mutual_information, information, atol=1e-5)
    np.testing.assert_allclose(model.score(ROWS).samples[:, 0], logits[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("method", "encoders"), [("softmax", 1), ("ensemble", 2), ("mc", 2)], ids=str
)
def test_an_encoder_is_stored_and_run_once(bundle, method, encoders, monkeypatch):
    ran, run = [], Session.run
    monkeypatch.setattr(Session, "run", lambda s, *a, **k: ran.append(s._name) or run(s, *a, **k))
    edgeuq.load(bundle, device="cpu").score(ROWS, method=method)
    assert sum(name.startswith("encoder") for name in ran) == encoders
    assert len(list(bundle.glob("encoder*.onnx"))) == 2


def test_mc_takes_k_samples_of_each_member_with_masks_of_its_own(bundle):
    model = edgeuq.load(bundle)
    samples = model.score(ROWS, method="mc", k=50).samples.reshape(len(ROWS), 3, 50, 3)
    # The heads are linear, and 50 stratified masks at a rate of 0.3 average to exactly 1.
    np.testing.assert_allclose(
        samples.mean(axis=2), model.score(ROWS, method="ensemble").samples, atol=1e-4
    )
    keys = [g.noise[0].key for g in open_bundle(bundle).manifest.heads["mc"].graphs]
    assert len(set(keys)) == 3


def test_fitting_never_discards_the_members(bundle):
    with pytest.raises(EdgeuqError, match="exported with its own ensemble"):
        fit_head("ensemble", "unread.csv", bundle)


def test_transformers_that_differ_in_their_classifier_share_an_encoder(run_cli, tmp_path):
    first = transformer("bert", num_hidden_layers=1)
    members = {"a": first, "b": nudged(first, lambda m: m.classifier, 1)}
    for name, member in members.items():
        member.save_pretrained(tmp_path / name)
        word_tokenizer().save_pretrained(tmp_path / name)
    assert "2, on 1 encoder" in run_cli("export", *members).stdout
    texts = sentences([3, 9, 5])
    feed = word_tokenizer()(texts, padding=True, return_tensors="pt")
    logits = torch.stack([member(**feed).logits for member in members.values()], 1).detach()
    samples = edgeuq.load("ensemble.edgeuq").score(texts, method="ensemble").samples
    np.testing.assert_allclose(samples, logits, atol=1e-4)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda: mlp(outputs=4), "differs from the first in its labels"),
        (
            lambda: torch.nn.Sequential(torch.nn.Linear(5, 3)),
            "differs from the first in its inputs",
        ),
        (mlp, "same model as member 1"),
    ],
)
def test_members_that_do_not_belong_together_are_refused(second, message, tmp_path):
    with pytest.raises(EdgeuqError, match=message):
        quiet_export([mlp(), second()], tmp_path / "m.edgeuq")
    assert list(tmp_path.iterdir()) == []
