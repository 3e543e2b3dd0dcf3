import os

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from edgeuq.errors import EdgeuqError
from edgeuq.export.modalities.image_processors import load_processor
from edgeuq.export.modalities.text_tokenizers import load_tokenizer, token_limit
from edgeuq.modalities.image.pixels import prepare_image

downloads = pytest.mark.skipif("EDGEUQ_DATA" not in os.environ, reason="downloads from the hub")
WORDS = ["[UNK]", "[CLS]", "[PAD]", "[SEP]", "[MASK]", "a", "fine", "film", "##s"]


def write_vocabulary(folder, words=WORDS):
    (folder / "vocab.txt").write_text("\n".join(words) + "\n")
    return folder / "vocab.txt"


@pytest.mark.parametrize("form", ["file", "folder", "folder with a config"])
def test_vocabulary_alone(form, tmp_path):
    file = write_vocabulary(tmp_path)
    if form == "folder with a config":
        transformers.BertConfig().save_pretrained(tmp_path)
    loaded = load_tokenizer(str(file if form == "file" else tmp_path))
    pair = loaded.tokenizer.encode("A fine", "films too")
    assert pair.ids == [1, 5, 6, 3, 7, 8, 0, 3]
    assert pair.type_ids == [0, 0, 0, 0, 1, 1, 1, 1]
    assert (loaded.pad_id, loaded.max_tokens, loaded.has_segments) == (2, None, True)


def test_cased_vocabulary_is_not_lowered(tmp_path):
    loaded = load_tokenizer(str(write_vocabulary(tmp_path, [*WORDS, "Fine"])))
    assert loaded.tokenizer.encode("Fine fine").ids == [1, 9, 6, 3]


def test_settings_beside_a_vocabulary_are_followed(tmp_path):
    settings = '{"tokenizer_class": "BertTokenizer", "do_lower_case": false, "model_max_length": 9}'
    (tmp_path / "tokenizer_config.json").write_text(settings)
    loaded = load_tokenizer(str(write_vocabulary(tmp_path)))
    assert (loaded.tokenizer.encode("Fine fine").ids, loaded.max_tokens) == ([1, 0, 6, 3], 9)


def test_saved_truncation_and_padding_are_cleared(tmp_path):
    bert = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    saved = Tokenizer.from_str(bert.backend_tokenizer.to_str())
    saved.enable_truncation(4)
    saved.enable_padding(pad_id=2, length=12)
    saved.save(str(tmp_path / "mine.json"))
    loaded = load_tokenizer(str(tmp_path / "mine.json"))
    assert loaded.tokenizer.encode("a fine film").ids == [1, 5, 6, 7, 3]
    assert (loaded.pad_id, loaded.has_segments) == (2, True)


@pytest.mark.parametrize("model_type", [None, "bert", "roberta", "gpt2", "deberta-v2", "t5"])
def test_folder_without_a_tokenizer_shows_the_flag(model_type, tmp_path):
    if model_type:
        transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(EdgeuqError, match="--tokenizer"):
        load_tokenizer(str(tmp_path))


def test_bad_tokenizer_files(tmp_path):
    with pytest.raises(EdgeuqError, match="does not exist"):
        load_tokenizer("tokeniser.json")
    with pytest.raises(EdgeuqError, match="not a BERT vocabulary"):
        load_tokenizer(str(write_vocabulary(tmp_path, ["a", "fine"])))
    (tmp_path / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(EdgeuqError, match="Cannot load a tokenizer"):
        load_tokenizer(str(tmp_path / "tokenizer.json"))


@downloads
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "FacebookAI/roberta-base",
        "openai-community/gpt2",
    ],
)
def test_hub_tokenizer_equals_that_of_transformers(name):
    loaded, reference = load_tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    for texts in (["Naïve café, 東京! " * 300], ["Is it GOOD?", " it's fine 🙂"]):
        found, expected = loaded.tokenizer.encode(*texts), reference(*texts)
        assert found.ids == expected["input_ids"]
        assert (found.type_ids if loaded.has_segments else None) == expected.get("token_type_ids")
    assert loaded.pad_id == reference.pad_token_id
    assert loaded.max_tokens == (1024 if "gpt2" in name else 512)


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta", "mpnet", "gpt2"])
def test_token_limit_is_the_longest_input_that_runs(model_type):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 9}
    config = transformers.AutoConfig.for_model(model_type, max_position_embeddings=20, **sizes)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    limit = token_limit(model, config)
    assert limit == token_limit(None, config) == token_limit(torch.nn.Sequential(model), None)
    model(torch.full((1, limit), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, limit + 1), 5))


def test_models_without_positions_have_no_token_limit():
    assert token_limit(torch.nn.Embedding(9, 2, padding_idx=0), None) is None
    assert token_limit(None, transformers.XLNetConfig(n_layer=1)) is None


def assert_reproduced(processor, assets):
    settings = load_processor(assets).settings
    for shape in [(375, 500), (333, 101), (17, 23), (224, 224)]:
        image = Image.fromarray(np.random.default_rng(1).integers(256, size=(*shape, 3), dtype="B"))
        expected = processor(image, return_tensors="np")["pixel_values"][0]
        np.testing.assert_array_equal(prepare_image(image, settings), expected, strict=True)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 24, "width": 32}}),
        ("ViT", {"do_normalize": False, "do_rescale": True}),
        ("ConvNext", {"size": {"shortest_edge": 33}, "crop_pct": 0.9}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("DeiT", {}),
        ("MobileViT", {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}),
        ("Bit", {}),
        ("Bit", {"size": {"shortest_edge": 20}, "crop_size": {"height": 25, "width": 25}}),
    ],
)
def test_image_processor_is_reproduced(kind, settings, tmp_path):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    processor.save_pretrained(tmp_path)
    assert_reproduced(processor, str(tmp_path))


@pytest.mark.parametrize(
    ("kind", "step"), [("Donut", "do_pad"), ("EfficientNet", "scaling of pixels.*EfficientNet")]
)
def test_other_image_steps_are_refused_by_name(kind, step, tmp_path):
    getattr(transformers, f"{kind}ImageProcessorPil")().save_pretrained(tmp_path)
    with pytest.raises(EdgeuqError, match=f"{step}.*--preprocess"):
        load_processor(str(tmp_path))


def test_folder_without_an_image_processor_shows_the_flag(tmp_path):
    transformers.ViTConfig().save_pretrained(tmp_path)
    with pytest.raises(EdgeuqError, match="--preprocess"):
        load_processor(str(tmp_path))


@downloads
@pytest.mark.parametrize(
    ("kind", "name"), [("ConvNext", "microsoft/resnet-50"), ("ViT", "google/vit-base-patch16-224")]
)
def test_hub_image_processor_is_reproduced(kind, name):
    assert_reproduced(getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(name), name)
