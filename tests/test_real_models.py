"""Published models on real rows. These download weights, and skip without EDGEUQ_DATA."""

import csv

import numpy as np
import pytest

import edgeuq
from edgeuq.uncertainty.metrics import expected_calibration_error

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


def test_sst2_gets_794_right_with_pytorchs_logits(sst2_bundle, data_folder):
    rows = read(data_folder / "sst2/validation.csv")
    texts, labels = [row["text"] for row in rows], np.array([int(row["label"]) for row in rows])
    model = edgeuq.load(sst2_bundle, device="cpu")
    scores = model.score(texts)
    assert (scores.probabilities.argmax(axis=1) == labels).sum() == 794
    assert round(expected_calibration_error(scores.probabilities, labels), 3) == 0.080
    expected = pytorch_logits(SST2, [(text,) for text in texts[:40]])
    np.testing.assert_allclose(scores.samples[:40, 0], expected, atol=1e-4, rtol=0)
    alone = [model.score(text, method="mc").probabilities[0] for text in texts[:40]]
    together = model.score(texts[:40], method="mc").probabilities
    np.testing.assert_allclose(alone, together, atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
def test_511_512_and_513_tokens(sst2_bundle):
    texts = ["dull " * 508 + ending for ending in ("but", "but great", "but great fun")]
    scores = edgeuq.load(sst2_bundle, device="cpu").score(texts)
    assert scores.truncated == 1
    expected = pytorch_logits(SST2, [(text,) for text in texts])
    np.testing.assert_allclose(scores.samples[:, 0], expected, atol=1e-4, rtol=0)


def test_a_cross_encoder_keeps_its_segment_ids(data_folder, tmp_path):
    from tests.models import quiet_export

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [
        (row["text"], row["text_pair"]) for row in read(data_folder / "rte/validation.csv", 12)
    ]
    result = quiet_export(name, tmp_path / "m.edgeuq", output_kind="logits")
    found = np.diff(edgeuq.load(result.path, device="cpu").score(pairs).samples[:, 0])
    np.testing.assert_allclose(found, pytorch_logits(name, pairs), atol=1e-4, rtol=0)
