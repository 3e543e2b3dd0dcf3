"""`--shrink`, on small models that were trained a little, against the models themselves."""

import copy

import numpy as np
import onnx
import pytest
import soundfile
import torch
import transformers
from torch import nn

import edgeuq
from edgeuq import EdgeuqError, RowError
from edgeuq.bundle import open_bundle
from edgeuq.calibration import calibrate
from edgeuq.export.shrinking import pipeline
from edgeuq.export.shrinking.pruning import Moments, rank_units
from edgeuq.export.shrinking.structure import Group, find_structure, keep_units
from edgeuq.fit import fit_exits, fit_novelty
from edgeuq.pack import pack
from tests.blobs import blobs, leaning_texts
from tests.hurrying import hurry_exits
from tests.models import quiet_export, transformer, word_tokenizer

ROWS, CLASSES = blobs(600, 0)
ROWS = ROWS.astype(np.float32)


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(pipeline, "_MEASURING_BATCHES", (12, 12))
    monkeypatch.setattr(pipeline, "_STEPS", (60, 60))


def trained(model, inputs, targets, loss=nn.functional.cross_entropy, steps=60, rate=3e-3):
    optimiser = torch.optim.Adam(model.parameters(), rate)
    for _ in range(steps):
        optimiser.zero_grad()
        outputs = (
            model(**inputs).logits if isinstance(inputs, dict) else model(torch.tensor(inputs))
        )
        loss(outputs, torch.tensor(targets)).backward()
        optimiser.step()
    return model.eval()


def wide(outputs):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU()]
    return nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(128, outputs))


def weights_in(bundle):
    graphs = (onnx.load(bundle / name).graph for name in ("encoder.onnx", "head.onnx"))
    return sum(
        np.prod(each.dims) for graph in graphs for each in graph.initializer if each.dims[1:]
    )


def test_the_result_is_a_smaller_and_ordinary_bundle(run_cli, tmp_path):
    model = trained(wide(3), ROWS, CLASSES)
    before = copy.deepcopy(model.state_dict())
    torch.save(model, "m.pt")
    np.savez("train.npz", X=ROWS, y=CLASSES)
    said = run_cli("export", "m.pt", "--shrink", 6, "--example", "train.npz").stdout
    bundle = tmp_path / "m.edgeuq"
    assert 4 / 5 * 17_280 / 6 <= weights_in(bundle) <= 17_280 / 6
    for words in ("a smaller model", "left alone", "took no part", "same labels; accuracy"):
        assert words in said and words in run_cli("info").stdout
    assert "times as fast as before" in said

    new, truth = blobs(500, 1)
    expected = model(torch.tensor(new, dtype=torch.float32)).softmax(1).detach().numpy()
    assert np.abs(edgeuq.load(bundle).score(new).probabilities - expected).mean() < 0.02
    with pytest.raises(RowError, match="as training rows"):
        calibrate((ROWS[:300], CLASSES[:300]), bundle)
    fit_novelty(ROWS, bundle, holdout=new)
    calibrate((new, truth), bundle)
    assert pack("p.onnx", bundle, method="mc", max_error=0.3, max_novelty=0.99).parity_error < 1e-5

    versions = [
        edgeuq.load(
            quiet_export(model, f"{at}.edgeuq", shrink=6, example=ROWS, seed=seed).path
        ).version
        for at, seed in enumerate((0, 0, 1))
    ]
    assert versions[0] == versions[1] != versions[2]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["value", "multi-label"])
def test_other_tasks(kind, tmp_path):
    targets, loss = ROWS[:, :2] * np.float32([1, 0.2]), nn.functional.mse_loss
    if kind == "multi-label":
        targets, loss = (
            (targets > 0).astype(np.float32),
            nn.functional.binary_cross_entropy_with_logits,
        )
    model, new = trained(wide(2), ROWS, targets, loss), blobs(300, 1)[0].astype(np.float32)
    result = quiet_export(model, tmp_path / "m.edgeuq", shrink=4, example=ROWS, output_kind=kind)
    found, expected = (
        edgeuq.load(result.path).score(new).samples[:, 0],
        model(torch.tensor(new)).detach().numpy(),
    )
    assert (np.abs(found - expected).mean(0) < 0.1 * expected.std(0)).all()
    assert (result.agreement is None) == (kind == "value")


def test_a_transformer_loses_heads_and_units_and_goes_on_to_int8_and_exits(tmp_path, monkeypatch):
    texts, classes = leaning_texts(300, 0)
    tokenizer, model = (
        word_tokenizer(),
        transformer("bert", intermediate_size=128, initializer_range=0.05),
    )
    inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    for part in (trained(model, inputs, classes, steps=25), tokenizer):
        part.save_pretrained(tmp_path / "bert")
    result = quiet_export(
        tmp_path / "bert", tmp_path / "m.edgeuq", shrink=2.5, example=texts, precision="int8"
    )
    checks = open_bundle(result.path).manifest.checks
    assert 2.5 <= checks["shrink"] < 3 and checks["fixed_layers"] > 0
    new = leaning_texts(200, 1)[0]
    expected = model(**tokenizer(new, padding=True, return_tensors="pt")).logits.argmax(1).numpy()
    scores = edgeuq.load(result.path).score(new, method="mc")
    assert (scores.probabilities.argmax(1) == expected).mean() > 0.9 < result.agreement

    hurry_exits(monkeypatch)
    fit_exits(texts, result.path, holdout=leaning_texts(200, 2)[0], agreement=0.9)
    early = edgeuq.load(result.path, early_exit=True).score(new)
    assert early.exit.min() < 2 and (early.prediction == scores.prediction).mean() > 0.8


def test_a_convolutional_network_of_clips(tmp_path):
    rng, pitches = np.random.default_rng(0), np.arange(160) % 3
    waves = np.sin(np.outer(0.3 + 0.5 * pitches, np.arange(400)) + rng.uniform(0, 6, (160, 1)))
    waves = (0.4 * waves + 0.1 * rng.normal(size=waves.shape)).astype(np.float32)
    (tmp_path / "clips").mkdir()
    for at, wave in enumerate(waves):
        soundfile.write(tmp_path / f"clips/{at}.wav", wave, 8000)
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 32, 9, 4), nn.ReLU(inplace=True)),
        *(
            nn.Conv1d(32, 32, 3, padding="same", dilation=2, bias=False),
            nn.BatchNorm1d(32),
            nn.ReLU(),
        ),
        *(nn.AdaptiveAvgPool1d(2), nn.Flatten(), nn.Linear(64, 3)),
    )
    options = {
        "shrink": 3,
        "example": tmp_path / "clips",
        "preprocess": {"sample_rate": 8000, "seconds": 0.05},
    }
    result = quiet_export(trained(model, waves, pitches), tmp_path / "m.edgeuq", **options)
    found = edgeuq.load(result.path).score(list(waves), sample_rate=8000).prediction
    assert (found.astype(int) == pitches).mean() > 0.95 < result.agreement


class FusedAttention(nn.Module):
    """As timm writes it: one layer for queries, keys and values, and counts as attributes."""

    def __init__(self):
        super().__init__()
        self.heads, self.head_dim, self.width = 4, 4, 16
        self.qkv, self.out, self.last = nn.Linear(16, 48), nn.Linear(16, 16), nn.Linear(16, 2)

    def forward(self, x):
        parts = (
            self.qkv(x).reshape(*x.shape[:2], 3, self.heads, self.head_dim).permute(2, 0, 3, 1, 4)
        )
        mixed = nn.functional.scaled_dot_product_attention(*parts).transpose(1, 2)
        return self.last((x + self.out(mixed.reshape(*x.shape[:2], self.width))).mean(1))


SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 64,
}
SPEECH = {
    "conv_dim": (16, 16),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 4,
    "classifier_proj_size": 32,
}
BLOCK = {(32, 8), (64, 1)}  # the channels of each group, and how many make a unit
ARCHITECTURES = {
    "roberta": (lambda: transformer("roberta", **SMALL), torch.full((2, 7), 9), BLOCK),
    "vit": (
        lambda: transformers.ViTForImageClassification(
            transformers.ViTConfig(**SMALL, image_size=32)
        ),
        torch.randn(2, 3, 32, 32),
        BLOCK,
    ),
    "wav2vec2": (
        lambda: transformers.Wav2Vec2ForSequenceClassification(
            transformers.Wav2Vec2Config(**SMALL, **SPEECH)
        ),
        torch.randn(2, 400),
        {(16, 1), *BLOCK},
    ),
    "resnet": (
        lambda: transformers.ResNetForImageClassification(
            transformers.ResNetConfig(embedding_size=8, hidden_sizes=[24, 48], depths=[1, 1])
        ),
        torch.randn(2, 3, 32, 32),
        {(6, 1), (12, 1), (48, 1)},
    ),
    "fused": (FusedAttention, torch.randn(2, 5, 16), {(16, 4)}),
    "depthwise": (
        lambda: nn.Sequential(
            nn.Conv2d(3, 12, 1), nn.Conv2d(12, 12, 3, groups=12), nn.Conv2d(12, 2, 4)
        ),
        torch.randn(2, 3, 6, 6),
        {(12, 1)},
    ),
    "a norm that mixes units": (
        lambda: nn.Sequential(nn.Linear(4, 8), nn.Softmax(1), nn.Linear(8, 2)),
        torch.randn(2, 4),
        set(),
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_groups_are_found_by_structure_and_come_out_together(name):
    make, inputs, expected = ARCHITECTURES[name]

    def run(model):
        return getattr(outputs := model(inputs), "logits", outputs)

    groups = find_structure(model := make().eval(), run).groups
    found = {(each.channels, each.size) for each in groups}
    assert found - {(32, 1)} == expected  # a classifier's own layer counts only in a tiny model
    for group in groups:
        keep_units(model, group, torch.arange(group.units // 2))
    assert run(model).isfinite().all()


def test_the_ranking_is_forward_selection_by_least_squares():
    torch.manual_seed(0)
    inputs, reader = torch.randn(800, 12) @ torch.randn(12, 12), nn.Linear(12, 1)
    moments = Moments(reader)
    moments.add(inputs, torch.ones(800, 1))
    targets, centred, chosen = reader(inputs).detach(), inputs - inputs.mean(0), []

    def residual(units):
        own = centred[:, [column for unit in units for column in (2 * unit, 2 * unit + 1)]]
        return float(
            (targets - targets.mean() - own @ torch.linalg.lstsq(own, targets).solution).norm()
        )

    for _ in range(3):
        chosen.append(min({*range(6)} - {*chosen}, key=lambda unit: residual([*chosen, unit])))
    assert rank_units(Group((), (), "", 12, 2), moments).order[:3].tolist() == chosen


def test_what_cannot_be_shrunk_is_refused_with_the_reason(tmp_path):
    model = trained(wide(3), ROWS, CLASSES, steps=1)
    torch.onnx.export(model, (torch.tensor(ROWS[:2]),), tmp_path / "m.onnx", verbose=False)
    parity = np.sign(np.sin(40 * ROWS).prod(axis=1)).clip(0).astype(int)
    by_heart = trained(wide(2), ROWS, parity, steps=400, rate=1e-2)
    cases = [
        (model, {"shrink": 1}, "a number above 1"),
        (model, {"example": None}, "Add --example"),
        (model, {"example": np.tile(ROWS[:99], (3, 1))}, "needs 100 different rows, .* has 99"),
        (model, {"shrink": 500}, r"out of reach: .* only \d+\.?\d* times less"),
        (tmp_path / "m.onnx", {}, "takes a PyTorch module"),
        (nn.Linear(4, 3), {}, "found no heads, units or channels"),
        (by_heart, {"shrink": 40}, "has collapsed"),
    ]
    for source, options, message in cases:
        with pytest.raises(EdgeuqError, match=message):
            quiet_export(source, tmp_path / "m.edgeuq", **{"shrink": 3, "example": ROWS} | options)
    assert not (tmp_path / "m.edgeuq").exists()


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = wide(3)

    def forward(self, a, b):
        return self.layers(torch.cat([a, b], 1))


def test_the_inputs_of_a_dict_go_by_their_names(tmp_path):
    trained((model := TwoInputs()).layers, ROWS, CLASSES)
    inputs = {"a": ROWS[:, :2], "b": ROWS[:, 2:] + 1}
    found = [
        edgeuq.load(quiet_export(model, tmp_path / f"{at}.edgeuq", example=each, shrink=3).path)
        for at, each in enumerate([inputs, dict(reversed(inputs.items()))])
    ]
    np.testing.assert_array_equal(*(each.score(ROWS).probabilities for each in found))
