"""Tiny PyTorch models for the tests."""

import warnings

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn

from edgeuq import EdgeuqWarning
from edgeuq.export import export
from tests.blobs import WORDS, blobs, leaning_texts
from tests.fast_tracing import speed_up_tracing

speed_up_tracing()

VOCABULARY = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *WORDS]
LABELS = ["negative", "neutral", "positive"]
WITH_SEGMENTS = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}

_SIZES = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
TRANSFORMERS = {
    "bert": _SIZES,
    "distilbert": {"dim": 32, "n_heads": 4, "hidden_dim": 48},
    "roberta": _SIZES | {"type_vocab_size": 1},
    "electra": _SIZES | {"embedding_size": 16},
    "deberta-v2": _SIZES
    | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 32}
    | {"position_buckets": 8},
    "modernbert": _SIZES | {"local_attention": 8, "classifier_dropout": 0.1},
    "gpt2": {"n_embd": 32, "n_head": 4, "pad_token_id": None},
}


def quiet_export(source, output, **options):
    with warnings.catch_warnings(action="ignore", category=EdgeuqWarning):
        return export(source, output, **options)


def mlp(outputs=3, rate=0.3, width=32):
    torch.manual_seed(0)
    layers = [nn.Linear(4, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Dropout(rate), nn.Linear(width, outputs))


def trained_mlp(width=32):
    model = mlp(width=width)
    rows, classes = map(torch.tensor, blobs(300, seed=99))
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(150):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(rows), classes).backward()
        optimiser.step()
    return model.eval()


def word_tokenizer(framed=True, **settings):
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(VOCABULARY)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if framed:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="[CLS] $A [SEP]",
            pair="[CLS] $A [SEP] $B:1 [SEP]:1",
            special_tokens=[("[CLS]", 2), ("[SEP]", 3)],
        )
    special = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]"} if framed else {}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="[UNK]", **special, **settings
    )


def transformer(architecture, **changes):
    settings = {
        "vocab_size": len(VOCABULARY),
        "num_hidden_layers": 2,
        "max_position_embeddings": 64,
        "pad_token_id": 1,
        "bos_token_id": 2,
        "eos_token_id": 3,
        "id2label": dict(enumerate(LABELS)),
    }
    config = transformers.AutoConfig.for_model(
        architecture, **settings | TRANSFORMERS[architecture] | changes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    # The usual small weights would make every text score alike, and hide any fault.
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    return model


def save_transformer(architecture, folder, **changes):
    transformer(architecture, **changes).save_pretrained(folder)
    framed = architecture != "gpt2"
    word_tokenizer(framed, **WITH_SEGMENTS if framed else {}).save_pretrained(folder)
    return folder


def save_trained_bert(folder, **changes):
    """A BERT of four blocks that has learnt the classes of `leaning_texts`."""
    model, tokenizer = (
        transformer("bert", num_hidden_layers=4, **changes).train(),
        word_tokenizer(**WITH_SEGMENTS),
    )
    optimiser = torch.optim.Adam(model.parameters(), 0.003)
    for step in range(80):
        texts, classes = leaning_texts(32, 1000 + step)
        encoded = tokenizer(texts, return_tensors="pt", padding=True)
        optimiser.zero_grad()
        model(**encoded, labels=torch.tensor(classes)).loss.backward()
        optimiser.step()
    for part in (model.eval(), tokenizer):
        part.save_pretrained(folder)
    return folder
