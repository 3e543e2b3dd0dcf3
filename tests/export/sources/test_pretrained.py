"""Transformers models in every form, and ONNX files with or without their config."""

import json
import os

import numpy as np
import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file

import edgeuq
from edgeuq.errors import EdgeuqError
from edgeuq.export.sources import load_source
from tests.models import quiet_export, save_transformer

IDS = torch.tensor([[3, 7, 9, 4]])
TEXT_TYPES = ["bert", "distilbert", "roberta", "electra", "deberta-v2", "modernbert", "gpt2"]
SIZES = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}


def tiny_config(model_type="bert", **settings):
    return transformers.AutoConfig.for_model(
        model_type, vocab_size=20, pad_token_id=0, **SIZES, **settings
    )


def classifier(model_type="bert", **settings):
    config = tiny_config(model_type, **settings)
    return transformers.AutoModelForSequenceClassification.from_config(config).eval()


def assert_same(source, model, inputs=IDS):
    assert type(source.module) is type(model)
    assert source.config is source.module.config
    torch.testing.assert_close(source.module(inputs).logits, model(inputs).logits)


def test_folder_loads_silently_as_float32(tmp_path, capfd):
    model = classifier().to(torch.bfloat16)
    model.save_pretrained(tmp_path / "tuned")
    capfd.readouterr()
    source = load_source(tmp_path / "tuned")
    assert capfd.readouterr() == ("", "")
    assert (source.description, source.assets) == ("tuned", str(tmp_path / "tuned"))
    assert_same(source, model.float())


@pytest.mark.parametrize("model_type", TEXT_TYPES)
def test_whole_model_needs_no_flags(model_type, tmp_path):
    model = classifier(model_type, name_or_path="owner/base")
    model(IDS)
    torch.save(model, tmp_path / "model.pt")
    source = load_source(tmp_path / "model.pt")
    assert source.assets == "owner/base"
    assert_same(source, model)


def test_weights_use_the_config_beside_them(tmp_path):
    model = classifier(num_labels=3, architectures=["BertForMaskedLM"])
    model.config.save_pretrained(tmp_path)
    weights = {f"model.module.{key}": value for key, value in model.state_dict().items()}
    torch.save({"state_dict": weights}, tmp_path / "last.ckpt")
    source = load_source(tmp_path / "last.ckpt")
    assert source.assets == str(tmp_path)
    assert_same(source, model)


def test_weights_borrow_an_architecture_with_another_label_count(tmp_path):
    tiny_config(architectures=["BertForMaskedLM"]).save_pretrained(tmp_path / "base")
    model = classifier(num_labels=5)
    torch.save(model.state_dict(), tmp_path / "model.bin")
    source = load_source(tmp_path / "model.bin", model=str(tmp_path / "base"))
    assert (source.config.num_labels, source.assets) == (5, str(tmp_path / "base"))
    assert_same(source, model)


def test_image_weights_load_under_their_stored_and_their_live_names(tmp_path):
    config = transformers.ViTConfig(image_size=8, patch_size=4, **SIZES)
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "live.pt")
    for name in ("model.safetensors", "live.pt"):
        assert_same(load_source(tmp_path / name), model, torch.rand(2, 3, 8, 8))


def test_weights_that_do_not_fit_the_config_are_listed(tmp_path):
    classifier().save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    weights["head.bias"] = weights.pop("classifier.bias")
    torch.save(weights, tmp_path / "other.pt")
    with pytest.raises(EdgeuqError, match=r"missing: classifier\.bias; unexpected: head\.bias"):
        load_source(tmp_path / "other.pt")


@pytest.mark.parametrize(
    ("auto_class", "model_type", "message"),
    [
        ("AutoModel", "bert", "bare encoder.*fine-tuned first"),
        ("AutoModelForMaskedLM", "bert", "masked language modelling.*fine-tuned first"),
        ("AutoModelForCausalLM", "gpt2", "text generation"),
        ("AutoModelForTokenClassification", "modernbert", "token tagging"),
        ("AutoModelForQuestionAnswering", "bert", "question answering"),
    ],
)
def test_other_tasks_are_refused_in_every_form(auto_class, model_type, message, tmp_path):
    config = tiny_config(model_type)
    model = getattr(transformers, auto_class).from_config(config)
    model.save_pretrained(tmp_path)
    torch.save(model, tmp_path / "whole.pt")
    for source in (model, tmp_path, tmp_path / "whole.pt", tmp_path / "model.safetensors"):
        with pytest.raises(EdgeuqError, match=message):
            load_source(source)


def test_folder_without_classifier_weights_is_refused(tmp_path):
    transformers.BertModel(tiny_config()).save_pretrained(tmp_path)
    tiny_config().save_pretrained(tmp_path)
    with pytest.raises(EdgeuqError, match=r"has no classifier\.bias.*fine-tuned first"):
        load_source(tmp_path)


def test_own_subclass_of_a_bare_encoder_is_accepted():
    class Scorer(transformers.BertModel):
        pass

    assert load_source(Scorer(tiny_config())).config.model_type == "bert"


def write_graph(path, **options):
    text = '<ir_version: 10, opset_import: ["": 18]> g (float[N] x) => (float[N] y) {y = Add(x, w)}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(torch.ones(1).numpy(), "w"))
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, **options)
    return path


def test_onnx_file(tmp_path):
    source = load_source(write_graph(tmp_path / "net.onnx"))
    assert (source.onnx_path, source.form) == (tmp_path / "net.onnx", "onnx")
    assert source.module is source.config is source.assets is None


@pytest.mark.parametrize("graph", ["model.onnx", "onnx/model.onnx"])
def test_optimum_folder(graph, tmp_path):
    write_graph(tmp_path / graph)
    write_graph((tmp_path / graph).with_stem("model_quantized"))
    tiny_config(num_labels=4).save_pretrained(tmp_path)
    source = load_source(tmp_path)
    assert (source.onnx_path, source.assets) == (tmp_path / graph, str(tmp_path))
    assert source.config.num_labels == 4


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        ("DetrForObjectDetection", "object detection"),
        ("WhisperForConditionalGeneration", "audio transcription"),
        ("T5ForConditionalGeneration", "text generation"),
    ],
)
def test_optimum_folder_for_another_task(architecture, message, tmp_path):
    write_graph(tmp_path / "model.onnx")
    tiny_config(architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(EdgeuqError, match=message):
        load_source(tmp_path)


def test_incomplete_onnx_files(tmp_path):
    path = write_graph(
        tmp_path / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0
    )
    (tmp_path / "net.data").unlink()
    with pytest.raises(EdgeuqError, match=r"keeps its weights in net\.data"):
        load_source(path)
    path.write_bytes(path.read_bytes()[:30])
    with pytest.raises(EdgeuqError, match="not a whole ONNX model"):
        load_source(path)


@pytest.mark.skipif("EDGEUQ_DATA" not in os.environ, reason="downloads a model")
def test_hub_id():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    source = load_source(name)
    assert (source.description, source.assets) == (name, name)
    assert_same(source, transformers.AutoModelForSequenceClassification.from_pretrained(name))
    with pytest.raises(EdgeuqError, match="fine-tuned first"):
        load_source("distilbert/distilbert-base-uncased")


def test_a_hub_that_fails_for_one_file_is_not_taken_to_lack_it(tmp_path, monkeypatch):
    def fail(*arguments):
        raise TimeoutError("the gateway timed out")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    with pytest.raises(EdgeuqError, match=r"did not say whether it has .*\.json: the gateway"):
        load_source("own/model")


def test_a_cross_encoders_prompt_goes_before_the_first_text(tmp_path):
    folder = save_transformer("bert", tmp_path / "ranker")
    own = {"prompts": {"query": "a fine ", "other": "bad "}, "default_prompt_name": "query"}
    (tmp_path / "ranker/config_sentence_transformers.json").write_text(json.dumps(own))
    model = edgeuq.load(quiet_export(folder, tmp_path / "m.edgeuq").path)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)("a fine film", "a bad plot")
    source = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = source(**{name: torch.tensor([ids]) for name, ids in tokens.items()}).logits
    found = model.score([("film", "a bad plot")]).samples[:, 0]
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4)
