"""Every Transformers architecture, tiny and random, through the one code path."""

import json

import numpy as np
import onnx
import pytest
import torch
import transformers

import edgeuq
from edgeuq import EdgeuqError, EdgeuqWarning
from edgeuq.bundle import open_bundle
from tests.blobs import sentences
from tests.export.guarantees import check_guarantees, check_rows_are_independent
from tests.models import (
    LABELS,
    TRANSFORMERS,
    quiet_export,
    save_transformer,
    transformer,
    word_tokenizer,
)

TEXTS = sentences([1, 2, 5, 5, 6, 13, 30, 58])


def reference(model):
    tokenizer = word_tokenizer(framed=model.config.model_type != "gpt2")
    segments = getattr(model.config, "type_vocab_size", 0) > 1

    def logits_of(row):
        texts = [row] if isinstance(row, str) else row
        return model(
            **tokenizer(*texts, return_tensors="pt", return_token_type_ids=segments)
        ).logits

    return logits_of


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TRANSFORMERS)
def test_guarantees_hold(architecture, transformer_bundle):
    bundle, model = transformer_bundle(architecture), transformer(architecture)
    pairs = [] if architecture == "gpt2" else [(TEXTS[2], TEXTS[5]), (TEXTS[5], TEXTS[1])]
    check_guarantees(bundle, model, TEXTS + pairs, reference(model))

    manifest = open_bundle(bundle).manifest
    assert list(manifest.labels) == LABELS
    sampled = [site for site in manifest.encoders[0].sites if not site.frozen]
    assert len(sampled) == (2 if architecture in ("roberta", "electra") else 1)
    assert manifest.preprocess.max_tokens == (62 if architecture == "roberta" else 64)
    assert manifest.preprocess.ignores_padding == (architecture != "gpt2")
    has_segments = "token_type_ids" in [item.name for item in manifest.inputs]
    assert has_segments == (architecture in ("bert", "electra"))


def test_the_last_block_is_computed_for_one_token(text_bundle):
    graph = onnx.load(text_bundle / "encoder.onnx").graph
    weights = {tensor.name for tensor in graph.initializer}
    tokens = {v.name: v.type.tensor_type.shape.dim[1:2] for v in graph.value_info}
    layers = [n for n in graph.node if n.op_type == "MatMul" and n.input[1] in weights]
    one_token = [n for n in layers if tokens[n.output[0]][0].dim_value == 1]
    assert len(one_token) == 4  # the query, the attention's output and both feed-forward layers


@pytest.mark.parametrize("words", [61, 62, 63, 500])
def test_long_texts_are_truncated_and_counted(text_bundle, words, recwarn):
    (text,) = sentences([words])
    model = edgeuq.load(text_bundle)
    scores = model.score([text, "a fine film"])
    assert scores.truncated == (words > 62)
    assert [str(each.message)[:22] for each in recwarn] == ["1 of 2 texts were cut "] * (words > 62)
    cut = model.score(" ".join(text.split()[:62]))
    np.testing.assert_allclose(scores.probabilities[0], cut.probabilities[0], atol=1e-5)


def test_all_samples_every_site_whatever_the_padding(sampled_everywhere):
    sites = open_bundle(sampled_everywhere).manifest.encoders[0].sites
    assert [site.frozen for site in sites] == [None] * 8
    assert sum("attention_dropout" in site.name for site in sites) == 2
    check_rows_are_independent(sampled_everywhere, TEXTS, "mc")


def test_all_has_the_distribution_of_train_mode(sampled_everywhere):
    model, k = transformer("bert").train(), 4000
    ours = edgeuq.load(sampled_everywhere).score(TEXTS[4], method="mc", k=k).samples[0]
    encoded = word_tokenizer()([TEXTS[4]] * k, return_tensors="pt")
    torch.manual_seed(1)
    with torch.no_grad():
        theirs = model(**encoded).logits.numpy()
    assert (np.abs(ours.mean(0) - theirs.mean(0)) < 4 * theirs.std(0) * np.sqrt(2 / k)).all()
    np.testing.assert_allclose(ours.std(0), theirs.std(0), rtol=0.06)


def test_blocks_adds_the_last_blocks(tmp_path):
    folder = save_transformer("deberta-v2", tmp_path, num_hidden_layers=3)
    result = quiet_export(folder, tmp_path / "m.edgeuq", sample="blocks:2")
    layers = {name.split(".")[3] for name in result.sampled if ".layer." in name}
    assert layers == {"1", "2"}
    assert result.frozen["deberta.embeddings.dropout"] == "outside --sample"
    shares = [choice.head_share for choice in result.choices]
    assert [choice.sample for choice in result.choices] == ["head", "blocks:1", "blocks:2", "all"]
    assert shares[0] < shares[1] < shares[2] < shares[3] <= 1
    model = transformer("deberta-v2", num_hidden_layers=3)
    check_guarantees(result.path, model, TEXTS, reference(model))


def test_rate_zero_is_said_and_can_be_given_a_rate(tmp_path):
    from edgeuq.export import export

    folder = save_transformer("modernbert", tmp_path, classifier_dropout=0.0, num_hidden_layers=1)
    with pytest.warns(EdgeuqWarning, match="no dropout to sample"):
        result = export(folder, tmp_path / "none.edgeuq")
    assert result.frozen["drop"] == "its rate is 0"
    with pytest.raises(EdgeuqError, match="--add-dropout RATE"):
        edgeuq.load(result.path).score("a film", method="mc")

    result = quiet_export(folder, tmp_path / "added.edgeuq", add_dropout=0.2)
    assert result.sampled == ("drop",)
    assert edgeuq.load(result.path).score("a film", method="mc").mutual_information[0] > 1e-4


def test_a_pickled_model_asks_for_its_tokenizer(tmp_path):
    torch.save(transformer("distilbert"), tmp_path / "model.pt")
    with pytest.raises(EdgeuqError, match="--tokenizer"):
        quiet_export(tmp_path / "model.pt", tmp_path / "m.edgeuq")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pt"]


def test_the_wrong_tokenizer_is_refused(tmp_path):
    with pytest.raises(EdgeuqError, match="tokenizer or vocabulary is the model's own"):
        quiet_export(save_transformer("bert", tmp_path, vocab_size=10), tmp_path / "m.edgeuq")


class Wrapper(torch.nn.Module):
    """As people write them: their own head on a Transformers encoder."""

    def __init__(self):
        super().__init__()
        self.body = transformer("distilbert").distilbert
        self.drop = torch.nn.Dropout(0.3)
        self.out = torch.nn.Linear(32, 2)

    def forward(self, ids, mask):
        states = self.body(ids, attention_mask=mask).last_hidden_state
        mean = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return {"scores": self.out(self.drop(mean)), "states": states}


def test_a_wrapper_with_tokenizer_settings_left_on(tmp_path):
    saved = word_tokenizer().backend_tokenizer
    saved.enable_truncation(8)
    saved.enable_padding(length=20, pad_id=1, pad_token="[PAD]")
    saved.save(str(tmp_path / "tokenizer.json"))
    model = Wrapper().eval()
    result = quiet_export(model, tmp_path / "m.edgeuq", tokenizer=tmp_path / "tokenizer.json")

    def logits_of(text):
        ids = word_tokenizer()(text, return_tensors="pt")["input_ids"]
        return model(ids, torch.ones_like(ids))["scores"]

    check_guarantees(result.path, model, TEXTS, logits_of)
    assert json.loads((result.path / "tokenizer.json").read_text())["truncation"] is None


def test_token_tagging_in_a_wrapper_is_refused(tmp_path):
    word_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(EdgeuqError, match="token tagging"):
        quiet_export(Wrapper(), tmp_path / "m.edgeuq", tokenizer=tmp_path, model_output="states")


@pytest.mark.parametrize("architecture", ["vit", "resnet"])
def test_image_models_match_their_own_processor(architecture, tmp_path):
    from PIL import Image

    torch.manual_seed(0)
    if architecture == "vit":
        config = transformers.ViTConfig(
            image_size=32, patch_size=8, num_hidden_layers=2, **TRANSFORMERS["bert"]
        )
        processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    rng = np.random.default_rng(0)
    paths = [tmp_path / f"{i}.png" for i in range(3)]
    for i, path in enumerate(paths):
        Image.fromarray(rng.integers(80 * i + 40, size=(50, 41 + 9 * i, 3), dtype=np.uint8)).save(
            path
        )

    result = quiet_export(tmp_path, tmp_path / "m.edgeuq", add_dropout=0.1)
    assert result.sampled == ("added_dropout",)
    model.classifier = torch.nn.Sequential(torch.nn.Identity(), model.classifier)
    model.added_dropout = model.classifier[0]
    model._modules = {"added_dropout": model.added_dropout} | model._modules

    def logits_of(path):
        pixels = processor(Image.open(path), return_tensors="pt")["pixel_values"]
        pooled = model.base_model(pixels)
        features = pooled.pooler_output.flatten(1) if architecture == "resnet" else pooled[0][:, 0]
        return model.classifier(features)

    check_guarantees(result.path, model, paths, logits_of)
