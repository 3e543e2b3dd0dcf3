"""Folders laid out as SetFit saves them, against scikit-learn on vectors pooled in NumPy."""

import json
import os

import joblib
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.svm import SVC

import edgeuq
from edgeuq import EdgeuqError
from edgeuq.export.sources import load_source
from edgeuq.modalities.text import TextSettings
from tests.blobs import leaning_texts, sentences
from tests.models import quiet_export, transformer, word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")
BODY = transformer("distilbert", num_hidden_layers=1).distilbert
TRAIN, CLASSES = leaning_texts(30, 0)
CLASSES = np.asarray(CLASSES)
TEXTS, LIMIT = sentences([1, 4, 9, 40]), 20
POOLS = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / np.sqrt(len(states)),
    "weightedmean": lambda states: np.average(states, 0, np.arange(len(states)) + 1),
    "lasttoken": lambda states: states[-1],
}
DENSE = np.random.default_rng(0).normal(size=(6, 32)).astype(np.float32) / 6
STEPS = {
    "Dense": lambda vectors: np.tanh(vectors @ DENSE.T),
    "Normalize": lambda vectors: vectors / np.linalg.norm(vectors, axis=1, keepdims=True),
}


def embed(texts, pools=("mean",), steps=()):
    tokenizer, vectors = word_tokenizer(), []
    for text in texts:
        encoded = tokenizer(text.lower(), truncation=True, max_length=LIMIT, return_tensors="pt")
        states = BODY(**encoded)[0][0].detach().numpy()
        vectors.append(np.hstack([POOLS[name](states) for name in pools]))
    vectors = np.array(vectors)
    for step in steps:
        vectors = STEPS[step](vectors)
    return vectors


def save_setfit(folder, head, pooling=None, steps=(), **settings):
    def write(name, content):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))

    for part in (BODY, word_tokenizer()):
        part.save_pretrained(folder)
    kinds = ["Transformer", "Pooling", *steps]
    paths = ["", *(f"{number}_{kind}" for number, kind in enumerate(kinds) if number)]
    listing = zip(kinds, paths, strict=True)
    write(
        "modules.json",
        [{"path": p, "type": f"sentence_transformers.models.{k}"} for k, p in listing],
    )
    write("1_Pooling/config.json", pooling or {"pooling_mode_mean_tokens": True})
    write("sentence_bert_config.json", {"max_seq_length": LIMIT, "do_lower_case": True})
    write("config_setfit.json", {"labels": None, "normalize_embeddings": False} | settings)
    if "Dense" in steps:
        sizes = {"in_features": 32, "out_features": 6, "bias": False}
        write(
            "2_Dense/config.json",
            sizes | {"activation_function": "torch.nn.modules.activation.Tanh"},
        )
        save_file({"linear.weight": torch.tensor(DENSE)}, folder / "2_Dense/model.safetensors")
    joblib.dump(head, folder / "model_head.pkl")
    return folder


def outputs(source):
    encoded = word_tokenizer()(
        TEXTS, truncation=True, max_length=LIMIT, padding=True, return_tensors="pt"
    )
    return source.module(**encoded).detach()


def test_body_pooling_and_head_export_as_one_model(tmp_path):
    names = np.array(["sad", "calm", "glad"])
    head = LogisticRegression(C=100).fit(embed(TRAIN, steps=["Normalize"]), names[CLASSES])
    save_setfit(tmp_path, head, steps=["Normalize"], labels=list(names))
    model = edgeuq.load(quiet_export(tmp_path, tmp_path / "m.edgeuq").path)
    texts = [*TEXTS, "A FINE Film", ""]
    assert model.labels == ("calm", "glad", "sad")
    expected = head.predict_proba(embed(texts, steps=["Normalize"]))
    np.testing.assert_allclose(model.score(texts).probabilities, expected, atol=1e-5)
    assert model.score(texts, method="mc").mutual_information.max() > 0


@pytest.mark.parametrize(
    ("pooling", "pools", "steps"),
    [
        ({"pooling_mode": list(POOLS)[::-1]}, list(POOLS)[::-1], []),
        ({"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}, ["cls", "max"], []),
        ({"pooling_mode": "mean"}, ["mean"], ["Dense"]),
    ],
)
def test_every_pooling_and_later_step(pooling, pools, steps, tmp_path):
    head = LogisticRegression(C=30).fit(embed(TRAIN, pools, [*steps, "Normalize"]), CLASSES)
    source = load_source(
        save_setfit(
            tmp_path, head, pooling, steps, normalize_embeddings=True, labels=["x", "y", "z"]
        )
    )
    expected = head.predict_proba(embed(TEXTS, pools, [*steps, "Normalize"]))
    np.testing.assert_allclose(outputs(source).softmax(1), expected, atol=1e-5)
    assert source.labels.names == ("x", "y", "z")


@pytest.mark.parametrize(
    ("head", "targets", "chances"),
    [
        (LogisticRegression(), CLASSES % 2, lambda found: found.softmax(1)),
        (OneVsRestClassifier(LogisticRegression()), CLASSES, lambda found: found),
        (
            OneVsRestClassifier(LogisticRegression()),
            np.eye(3, dtype=int)[CLASSES],
            lambda found: found,
        ),
        (
            MultiOutputClassifier(LogisticRegression()),
            np.eye(3, dtype=int)[CLASSES],
            lambda found: found,
        ),
    ],
    ids=["two classes", "one against the rest", "several labels", "several outputs"],
)
def test_every_head(head, targets, chances, tmp_path):
    expected = head.fit(embed(TRAIN), targets).predict_proba(embed(TEXTS))
    expected = np.array(expected)[..., 1].T if isinstance(expected, list) else expected
    for trust in (False, True):
        source = load_source(save_setfit(tmp_path, head), trust_pickle=trust)
        np.testing.assert_allclose(chances(outputs(source)), expected, atol=1e-5)


def test_code_in_the_head_runs_only_when_trusted(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "made"),)

    head = LogisticRegression().fit(embed(TRAIN), CLASSES)
    for extra in (MakesFolder(), np.array([MakesFolder()])):
        head.extra = extra
        with pytest.raises(EdgeuqError, match="--trust-pickle"):
            load_source(save_setfit(tmp_path, head))
        assert not (tmp_path / "made").exists()
    load_source(tmp_path, trust_pickle=True)
    assert (tmp_path / "made").exists()


def test_what_cannot_become_a_layer_is_refused(tmp_path):
    for trust in (False, True):
        with pytest.raises(EdgeuqError, match="holds a SVC"):
            load_source(save_setfit(tmp_path, SVC().fit(embed(TRAIN), CLASSES)), trust_pickle=trust)
    with pytest.raises(EdgeuqError, match="the step 2_LSTM"):
        load_source(
            save_setfit(tmp_path, LogisticRegression().fit(embed(TRAIN), CLASSES), steps=["LSTM"])
        )
    head = tmp_path / "model_head.pkl"
    head.write_bytes(head.read_bytes()[:-200])
    with pytest.raises(EdgeuqError, match="truncated"):
        load_source(tmp_path)


def test_a_truncated_embedding_and_a_prompt_are_as_the_library_has_them(tmp_path):
    def vectors(texts):
        return STEPS["Normalize"](embed([f"a fine {text}" for text in texts])[:, :8])

    head = LogisticRegression(C=100).fit(vectors(TRAIN), CLASSES)
    own = {"truncate_dim": 8, "prompts": {"task": "a fine "}, "default_prompt_name": "task"}
    save_setfit(tmp_path, head, normalize_embeddings=True)
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(own))
    found = edgeuq.load(quiet_export(tmp_path, tmp_path / "m.edgeuq").path).score(TEXTS)
    np.testing.assert_allclose(found.probabilities, head.predict_proba(vectors(TEXTS)), atol=1e-5)


@pytest.mark.parametrize(
    ("version", "strips"), [("3.4.1", True), ("5.3.0", True), ("5.4.0", False)]
)
def test_outer_spaces_go_where_the_library_that_saved_it_drops_them(version, strips, tmp_path):
    save_setfit(tmp_path, LogisticRegression().fit(embed(TRAIN), CLASSES))
    own = {"__version__": {"sentence_transformers": version}}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(own))
    settings = TextSettings(max_tokens=9, strip=load_source(tmp_path).texts.strip)
    assert settings.as_tokenized(" a ") == ("a" if strips else " a ")
