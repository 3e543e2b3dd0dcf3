"""Published models on real rows. These download weights, and skip without EDGEUQ_DATA."""

import csv
import runpy

import numpy as np
import pytest

import edgeuq
from edgeuq.calibration import calibrate
from tests.manual import ROOT
from tests.metrics import ece

pytestmark = pytest.mark.slow

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def read(path, limit=None):
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))[:limit]


def pytorch_logits(name, rows):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    with torch.no_grad():
        encoded = (tokenizer(*row, truncation=True, return_tensors="pt") for row in rows)
        return np.concatenate([model(**each).logits for each in encoded])


def labelled(path):
    rows = read(path)
    return [row["text"] for row in rows], np.array([int(row["label"]) for row in rows])


@pytest.fixture(scope="module")
def model(sst2_bundle):
    return edgeuq.load(sst2_bundle, device="cpu")


@pytest.fixture(scope="module")
def validation(model, data_folder):
    """The texts, their encoding and their labels."""
    texts, labels = labelled(data_folder / "sst2/validation.csv")
    return texts, model.encode(texts), labels


def test_sst2_gets_794_right_with_pytorchs_logits(model, validation):
    texts, encoded, labels = validation
    scores = model.score(encoded)
    assert (scores.probabilities.argmax(axis=1) == labels).sum() == 794
    assert round(ece(scores.probabilities, labels), 3) == 0.080
    expected = pytorch_logits(SST2, [(text,) for text in texts[:40]])
    np.testing.assert_allclose(scores.samples[:40, 0], expected, atol=1e-4, rtol=0)
    alone = [model.score(text, method="mc").probabilities[0] for text in texts[:40]]
    together = model.score(encoded[:40], method="mc").probabilities
    np.testing.assert_allclose(alone, together, atol=1e-5, rtol=0)


def test_sst2_calibrated_on_validation_holds_on_test(sst2_bundle, validation, copy_of, data_folder):
    bundle = copy_of(sst2_bundle)
    calibrate(validation[1:], bundle, method="softmax")
    texts, truth = labelled(data_folder / "sst2/test.csv")
    scores = edgeuq.load(bundle).score(texts, coverage=0.95, max_error=0.05)
    assert ece(scores.probabilities, truth) <= 0.035
    assert scores.set[np.arange(len(truth)), truth].mean() >= 0.94
    assert scores.set.sum(axis=1).mean() <= 1.3
    assert scores.defer.mean() <= 0.3
    assert (scores.probabilities.argmax(axis=1) != truth)[~scores.defer].mean() <= 0.05


@pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
def test_511_512_and_513_tokens(model):
    texts = ["dull " * 508 + ending for ending in ("but", "but great", "but great fun")]
    scores = model.score(texts)
    assert scores.truncated == 1
    expected = pytorch_logits(SST2, [(text,) for text in texts])
    np.testing.assert_allclose(scores.samples[:, 0], expected, atol=1e-4, rtol=0)


def test_the_cross_encoder_of_the_recipe_keeps_its_segment_ids(data_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["sentence_pairs.py"])
    recipe = runpy.run_path(str(ROOT / "export/sentence_pairs.py"))
    assert list(recipe["scores"].prediction) == ["relevant", "unrelated"]
    rows = read(data_folder / "rte/validation.csv", 12)
    pairs = [(row["text"], row["text_pair"]) for row in rows]
    found = np.diff(edgeuq.load(device="cpu").score(pairs).samples[:, 0])
    expected = pytorch_logits("cross-encoder/ms-marco-MiniLM-L6-v2", pairs)
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
