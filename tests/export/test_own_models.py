"""Models that users wrote themselves, with the preprocessing that they did around them."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import edgeuq
from edgeuq import EdgeuqError, EdgeuqWarning
from edgeuq.export import export
from tests.blobs import WORDS, blobs, sentences
from tests.export.guarantees import check_guarantees
from tests.models import mlp, quiet_export

VOCABULARY = ["<pad>", "<unk>", *WORDS]
TEXTS = [*sentences([1, 3, 5, 9, 9, 40, 200]), "A FINE unheard-of Film"]
ROWS = blobs(7)[0]


def ids_of(text, at_least=1):
    ids = [VOCABULARY.index(w) if w in VOCABULARY else 1 for w in text.lower().split()]
    return torch.tensor([ids + [0] * (at_least - len(ids))])


class WordCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.vectors = nn.Embedding(len(VOCABULARY), 8)
        self.convs = nn.ModuleList(nn.Conv2d(1, 6, (width, 8)) for width in (3, 4, 5))
        self.drop, self.out = nn.Dropout(0.3), nn.Linear(18, 3)

    def forward(self, text):
        maps = [conv(self.vectors(text)[:, None]).relu().squeeze(3) for conv in self.convs]
        pooled = [nn.functional.max_pool1d(each, each.size(2)).squeeze(2) for each in maps]
        return self.out(self.drop(torch.cat(pooled, 1)))


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.vectors, self.early = nn.Embedding(len(VOCABULARY), 8), nn.Dropout(0.2)
        self.rnn = layer(8, 6, 2, batch_first=True, bidirectional=True)
        self.drop, self.out = nn.Dropout(0.3), nn.Linear(12, 3)

    def forward(self, text):
        return self.out(self.drop(self.rnn(self.early(self.vectors(text)))[0][:, -1]))


class Packed(Recurrent):
    def forward(self, text, lengths):
        packed = pack_padded_sequence(self.vectors(text), lengths.cpu(), True, enforce_sorted=False)
        outputs, (hidden, _) = self.rnn(packed)
        mean = pad_packed_sequence(outputs, batch_first=True)[0].sum(1) / lengths[:, None]
        return self.out(self.drop(torch.cat([hidden[-2], hidden[-1]], 1) + mean))


@pytest.mark.parametrize(
    ("make", "sample"),
    [
        (WordCnn, "head"),
        (lambda: Recurrent(nn.LSTM), "all"),
        (lambda: Recurrent(nn.GRU), "head"),
        (lambda: Packed(nn.LSTM), "head"),
    ],
    ids=["cnn", "lstm", "gru", "packed lstm"],
)
def test_word_models_take_any_length(make, sample, tmp_path):
    torch.manual_seed(0)
    model = make().eval()
    preprocess = {"vocabulary": VOCABULARY, "lowercase": True}
    result = quiet_export(model, tmp_path / "m.edgeuq", preprocess=preprocess, sample=sample)

    def logits_of(text):
        ids = ids_of(text, 5 if isinstance(model, WordCnn) else 1)
        return model(ids, torch.tensor([ids.size(1)])) if isinstance(model, Packed) else model(ids)

    check_guarantees(result.path, model, TEXTS, logits_of)
    (long,) = sentences([3000])
    scores = edgeuq.load(result.path).score([long, ""])
    np.testing.assert_allclose(scores.samples[0], logits_of(long).detach(), atol=1e-4)


def test_a_model_trained_at_one_length_is_padded_to_it(tmp_path):
    model = Recurrent(nn.RNN).eval()
    preprocess = {"vocabulary": dict(zip(VOCABULARY, range(99), strict=False)), "pad_to": 12}
    result = quiet_export(model, tmp_path / "m.edgeuq", preprocess=preprocess)
    check_guarantees(result.path, model, TEXTS[:5], lambda text: model(ids_of(text, 12)))


def test_raw_rows_are_scaled_and_predictions_are_in_the_targets_units(tmp_path, run_cli):
    model = mlp(outputs=1).eval()
    torch.save(model, "price.pt")
    mean, std = np.array([1e6, 5, -3, 0]), np.array([10, 2, 0.5, 1])
    preprocess = {
        "features": ["area", "rooms", "age", "floor"],
        "target_mean": 300,
        "target_std": 40,
    }
    (tmp_path / "p.json").write_text(json.dumps(preprocess | {"mean": [*mean], "std": [*std]}))
    exported = run_cli("export", "price.pt", "--preprocess", "p.json", "--output-kind", "value")
    assert exported.exit_code == 0 and "No scaling" not in exported.stderr

    raw = ROWS * std + mean
    lines = ["id,floor,age,rooms,area", *(f"x,{','.join(map(str, row[::-1]))}" for row in raw)]
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    plain, sampled = (
        [json.loads(line) for line in run_cli("score", "rows.csv", *more).stdout.splitlines()]
        for more in ([], ["--method", "mc", "--k", 5000])
    )
    with torch.no_grad():
        expected = model(torch.tensor(ROWS))[:, 0] * 40 + 300
        spread = model.train()(torch.tensor(ROWS).expand(5000, -1, -1)).std(0)[:, 0] * 40
    np.testing.assert_allclose([row["prediction"] for row in plain], expected, atol=1e-3)
    np.testing.assert_allclose([row["epistemic_std"] for row in sampled], spread, rtol=0.06)


def test_the_export_says_when_no_scaling_is_stored(tmp_path):
    with pytest.warns(EdgeuqWarning, match="No scaling"):
        export(mlp(), tmp_path / "m.edgeuq")


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.kinds, self.drop, self.out = nn.Embedding(5, 4), nn.Dropout(0.2), nn.Linear(8, 3)

    def forward(self, numbers, kind):
        return self.out(
            self.drop(torch.cat([numbers.view(numbers.size(0), -1), self.kinds(kind)], 1))
        )


def test_an_example_may_be_a_data_file_with_its_labels(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2)).eval()
    windows = ROWS.reshape(7, 2, 2).astype(np.float32)
    np.savez(tmp_path / "train.npz", y=["ok"] * 7, X=windows)
    result = quiet_export(model, tmp_path / "m.edgeuq", example=tmp_path / "train.npz")
    found = edgeuq.load(result.path).score(windows).samples[:, 0]
    np.testing.assert_allclose(found, model(torch.tensor(windows)).detach(), atol=1e-5)


def test_an_example_of_one_row_and_two_inputs(tmp_path):
    model = TwoInputs().eval()
    np.savez(tmp_path / "example.npz", kind=[2], numbers=ROWS[:1].reshape(1, 2, 2))
    result = quiet_export(model, tmp_path / "m.edgeuq", example=tmp_path / "example.npz")
    rows = np.column_stack([ROWS, np.arange(7) % 5])

    def logits_of(row):
        return model(torch.tensor(row[None, :4]).float(), torch.tensor(row[4:]).long())

    for count in (3, 7):
        check_guarantees(result.path, model, rows[:count], logits_of)
    with pytest.raises(EdgeuqError, match=r"Row 1: .*column 5 must be a whole number"):
        edgeuq.load(result.path).score([[0, 0, 0, 0, 1.5]])


def plain_cnn():
    torch.manual_seed(0)
    features = [
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout2d(0.2),
    ]
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.4), nn.Linear(4 * 7 * 9, 2)).eval()


def test_a_plain_cnn_on_a_folder_of_images(tmp_path, run_cli):
    model, rng = plain_cnn(), np.random.default_rng(0)
    paths = [tmp_path / "pets" / name for name in ("cat/1.png", "cat/2.png", "dog/3.png")]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(30, 44, 3), dtype=np.uint8)).save(path)
    preprocess = {"size": [16, 20], "mean": [0.4, 0.5, 0.6], "std": 0.25}
    result = quiet_export(
        model, "m.edgeuq", preprocess=preprocess, sample="all", labels=["cat", "dog"]
    )

    def logits_of(path):
        pixels = np.asarray(Image.open(path).resize((20, 16), Image.Resampling.BILINEAR)) / 255
        return model(torch.tensor((pixels - [0.4, 0.5, 0.6]) / 0.25).float().permute(2, 0, 1)[None])

    check_guarantees(result.path, model, paths, logits_of)
    paths[1].write_bytes(b"not an image")
    assert "Row 2" in run_cli("score", "pets").stderr
    lines = run_cli("score", "pets", "--on-error", "skip").stdout.splitlines()
    assert ["error" in json.loads(line) for line in lines] == [False, True, False]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (plain_cnn, {}, r'--example FILE\.npy.*"size"'),
        (plain_cnn, {"preprocess": {"size": 64}}, r"images of shape \[3, 64, 64\]"),
        (WordCnn, {}, "--tokenizer"),
        (WordCnn, {"preprocess": {"vocabulary": WORDS}}, "unknown words"),
        (TwoInputs, {}, r"--example FILE\.npz"),
        (mlp, {"example": np.zeros((2, 5))}, r"rows of shape \[5\]"),
        (mlp, {"preprocess": {"means": [0]}}, "'means' is not one of"),
        (mlp, {"preprocess": {"mean": [0, 1]}}, "each of the 4 features"),
        (mlp, {"preprocess": {"std": [1, 0, 1, 1]}}, "not positive"),
        (mlp, {"preprocess": {"lowercase": True}}, "lowercase.*no use for"),
    ],
)
def test_what_is_missing_is_named(make, options, message, tmp_path):
    with pytest.raises(EdgeuqError, match=message):
        quiet_export(make(), tmp_path / "m.edgeuq", **options)
    assert list(tmp_path.iterdir()) == []
