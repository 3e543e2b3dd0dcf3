"""PEFT adapters, against PEFT's own unmerged model."""

import json
import sys

import numpy as np
import peft
import pytest
import torch
import transformers

import edgeuq
from edgeuq import EdgeuqError
from edgeuq.export.sources import load_source
from tests.blobs import sentences
from tests.models import LABELS, quiet_export, save_transformer, transformer, word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")
TEXTS = sentences([2, 9, 30])
ENCODED = word_tokenizer()(TEXTS, padding=True, return_tensors="pt")


def save_base(folder):
    """A bare encoder, as adapters are mostly trained from."""
    encoder = transformer("bert", num_hidden_layers=1, id2label=None).bert
    for part in (encoder, word_tokenizer()):
        part.save_pretrained(folder)
    return str(folder)


def adapted(base, settings, classes=5):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=classes
    )
    model = peft.get_peft_model(model, settings).eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * parameter.requires_grad * torch.randn_like(parameter)
    return model


def lora(**settings):
    return peft.LoraConfig(**{"task_type": "SEQ_CLS", "r": 2} | settings)


def assert_same(source, model):
    assert not any("peft" in type(each).__module__ for each in source.module.modules())
    torch.testing.assert_close(
        source.module(**ENCODED).logits, model(**ENCODED).logits, atol=1e-4, rtol=0
    )


def test_a_folder_with_only_an_adapter_exports_with_its_classifier(tmp_path):
    model = adapted(save_base(tmp_path / "base"), lora())
    model.save_pretrained(tmp_path / "adapter")
    result = quiet_export(tmp_path / "adapter", tmp_path / "m.edgeuq")
    found = edgeuq.load(result.path).score(TEXTS).samples[:, 0]
    np.testing.assert_allclose(found, model(**ENCODED).logits.detach(), atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        lora(use_dora=True),
        lora(target_modules=["word_embeddings"]),
        peft.IA3Config(task_type="SEQ_CLS"),
    ],
    ids=["dora", "embedding", "ia3"],
)
def test_other_adapters_merge_from_a_folder_and_live(settings, tmp_path):
    model = adapted(save_base(tmp_path / "base"), settings)
    model.save_pretrained(tmp_path / "adapter")
    assert_same(load_source(tmp_path / "adapter"), model)
    assert_same(load_source(model), model)
    assert any("peft" in type(each).__module__ for each in model.base_model.model.modules())


def test_a_base_that_has_moved_is_named_with_a_flag_and_lends_its_labels(tmp_path):
    model = adapted(str(save_transformer("bert", tmp_path / "base")), lora(), classes=3)
    model.save_pretrained(tmp_path / "adapter")
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(EdgeuqError, match=r"base model .* is not here. Add --model"):
        load_source(tmp_path / "adapter")
    source = load_source(tmp_path / "adapter", model=str(tmp_path / "moved"))
    assert_same(source, model)
    assert list(source.labels.names) == LABELS and "base model" in source.labels.assumed[0].what


@pytest.mark.parametrize(
    ("settings", "edit", "message"),
    [
        (lora(task_type=None), {}, r"lacks classifier\.bias.*would be random"),
        (lora(), {"task_type": "CAUSAL_LM"}, "adapter for CAUSAL_LM"),
        (lora(), {"target_modules": ["query", "key", "value"]}, r"missing: .*key\.lora_A"),
        (lora(), {"target_modules": ["query"]}, r"unexpected: .*value\.lora_A"),
        (peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2), {}, "learns a prompt"),
    ],
)
def test_an_adapter_that_would_answer_wrongly_is_refused(settings, edit, message, tmp_path):
    adapted(save_base(tmp_path / "base"), settings).save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    with pytest.raises(EdgeuqError, match=message):
        load_source(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("package", "file", "content"),
    [
        ("peft", "adapter_config.json", {}),
        ("timm", "config.json", {"architecture": "resnet18", "pretrained_cfg": {}}),
        ("torchvision", None, None),
    ],
)
def test_a_missing_library_says_what_to_install(package, file, content, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    if file:
        (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(EdgeuqError, match=f"pip install {package}"):
        load_source(tmp_path if file else "torchvision:resnet18")
    if package != "peft":
        torch.save({"w": torch.ones(1)}, tmp_path / "w.pt")
        with pytest.raises(EdgeuqError, match=f"pip install {package}"):
            load_source(tmp_path / "w.pt", model=f"{package}.models:resnet18")


def test_the_base_is_taken_at_the_revision_that_was_adapted(tmp_path, monkeypatch):
    cached, commits = tmp_path / "hub/models--own--base", {"v1": "a" * 40, "main": "b" * 40}
    (cached / "refs").mkdir(parents=True)
    for name, commit in commits.items():
        (cached / "refs" / name).write_text(commit)
        save_base(cached / "snapshots" / commit)
    newest = transformers.AutoModel.from_pretrained(cached / "snapshots" / commits["main"])
    newest.embeddings.word_embeddings.weight.data.normal_()
    newest.save_pretrained(cached / "snapshots" / commits["main"])
    model = adapted(cached / "snapshots" / commits["v1"], lora())
    model.save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_config.json"
    own = {"base_model_name_or_path": "own/base", "revision": "v1"}
    file.write_text(json.dumps(json.loads(file.read_text()) | own))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    source = load_source(tmp_path / "adapter")
    assert_same(source, model)
    assert source.assets.endswith(commits["v1"])


def test_a_base_that_was_published_for_transcription_takes_a_classifier(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    layers = {"conv_dim": (4,), "conv_stride": (80,), "conv_kernel": (80,), "intermediate_size": 8}
    config = transformers.Wav2Vec2Config(**sizes, **layers, num_conv_pos_embedding_groups=2)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForAudioClassification.from_pretrained(str(tmp_path / "base"))
    settings = lora(
        task_type=None, target_modules=["v_proj"], modules_to_save=["projector", "classifier"]
    )
    model = peft.get_peft_model(base, settings).eval()
    model.save_pretrained(tmp_path / "adapter")
    clips = torch.randn(2, 1600)
    found = load_source(tmp_path / "adapter").module(clips).logits
    torch.testing.assert_close(found, model(clips).logits, atol=1e-5, rtol=0)
