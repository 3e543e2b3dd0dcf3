"""A bundle's ids against its source's own tokenizer, from the raw text."""

import dataclasses
import json

import numpy as np
import pytest
import transformers
from tokenizers import normalizers, processors
from transformers.models.bert.tokenization_bert_legacy import BertTokenizerLegacy

from edgeuq import EdgeuqError
from edgeuq.bundle import open_bundle
from edgeuq.export.modalities import plan_inputs
from edgeuq.export.modalities import text as text_export
from edgeuq.export.modalities.plan import InputEvidence
from edgeuq.export.preprocess_file import Declared
from edgeuq.export.sources import load_source
from edgeuq.export.tracing.source_model import WantedOutput
from edgeuq.export.tracing.torch_model import TorchModel
from edgeuq.modalities.modality import ModelInput
from edgeuq.modalities.text.tokens import TextPreprocessor, TextSettings
from edgeuq.tables import ReadOptions
from tests.blobs import WORDS, sentences
from tests.export.by_hand import exported, logits, run_graph, text_classifier
from tests.models import VOCABULARY, WITH_SEGMENTS, transformer, word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")
PIECES = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *WORDS,
    "##s",
    "café",
    "cafe",
    "東",
    "京",
    "!",
]
LONG, OTHER = sentences([40, 31])
TEXTS = ["a fine film", "", "FINE films! Café 東京 [SEP] [MASK]", LONG, (LONG, OTHER), ("a", LONG)]


def export_with(tokenizer, folder, length="t", **options):
    """Also returns the graph. `tokenizer` is saved first, unless it is a path."""
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder / "tokenizer")
        tokenizer = folder / "tokenizer"
    path = text_classifier(folder / "m.onnx", 99, length)
    return *exported(path, folder, tokenizer=tokenizer, **options), path


def assert_equals_its_own(tokenizer, folder, texts=TEXTS):
    result, model, path = export_with(tokenizer, folder)
    for row in texts:
        batch = ([text] for text in ([row] if isinstance(row, str) else row))
        own = tokenizer(*batch, truncation=True, return_token_type_ids=True, return_tensors="np")
        expected = run_graph(path, own["input_ids"], own["token_type_ids"])
        np.testing.assert_allclose(logits(model, [row]), expected, atol=1e-5, err_msg=str(row))
    return open_bundle(result.path).manifest


def vocabulary_file(folder, words=PIECES):
    (folder / "vocab.txt").write_text("\n".join(words) + "\n", encoding="utf-8")
    return str(folder / "vocab.txt")


@pytest.mark.parametrize("side", ["right", "left"])
def test_long_texts_lose_the_end_that_the_tokenizer_names(side, tmp_path, run_cli):
    tokenizer = word_tokenizer(truncation_side=side, model_max_length=12)
    assert assert_equals_its_own(tokenizer, tmp_path).preprocess.truncation_side == side
    assert "equal to the source's own on" in run_cli("info", "m.edgeuq").stdout
    assert run_cli("pack", "-b", "m.edgeuq", "-o", "p.onnx").exit_code == 0
    packed = json.loads((tmp_path / "p.tokenizer.json").read_text())
    assert packed["truncation"]["direction"].lower() == side


def test_special_tokens_stay_text_if_the_tokenizer_says_so(tmp_path):
    vocabulary = {word: index for index, word in enumerate(PIECES)}
    tokenizer = transformers.BertTokenizer(
        vocab=vocabulary, split_special_tokens=True, model_max_length=16
    )
    assert_equals_its_own(tokenizer, tmp_path)


@pytest.mark.parametrize("settings", [{}, WITH_SEGMENTS])
def test_segments_are_given_only_if_the_tokenizer_gives_them(settings, tmp_path):
    tokenizer = word_tokenizer(**settings)
    for part in (transformer("bert"), tokenizer):
        part.save_pretrained(tmp_path)
    source = load_source(tmp_path)
    model = TorchModel(source.module, WantedOutput())
    plan = plan_inputs(InputEvidence(model, source, Declared({}), None, None, ReadOptions()))[0]
    assert {item.name for item in plan.inputs} == tokenizer("a fine", "bad film").keys()


@pytest.mark.parametrize("kind", ["legacy", "cased", "japanese", "protein"])
def test_a_tokenizer_that_exists_only_in_python_is_rebuilt(kind, tmp_path):
    texts = TEXTS
    if kind == "protein":
        words = ["<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTIDK", "<mask>"]
        tokenizer = transformers.EsmTokenizer(vocabulary_file(tmp_path, words), model_max_length=16)
        texts = ["KLAGV", "K L<mask>xyG", "LAGVSERTID" * 3]
    elif kind == "japanese":
        tokenizer = transformers.BertJapaneseTokenizer(
            vocabulary_file(tmp_path), model_max_length=16
        )
    else:
        file = vocabulary_file(tmp_path)
        tokenizer = BertTokenizerLegacy(file, do_lower_case=kind != "cased", model_max_length=16)
    assert not tokenizer.is_fast
    assert_equals_its_own(tokenizer, tmp_path, texts)


@pytest.mark.parametrize("given", ["folder", "vocab.txt"])
@pytest.mark.parametrize(
    ("file", "settings", "name"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "KoBertTokenizer"}, "KoBertTokenizer"),
        ("config.json", {"model_type": "bert", "tokenizer_class": "KoBertTokenizer"}, "KoBert"),
        ("tokenizer_config.json", {"tokenizer_class": "PhobertTokenizer"}, "PhobertTokenizer"),
        (
            "tokenizer_config.json",
            {"tokenizer_class": "BertJapaneseTokenizer", "subword_tokenizer_type": "character"},
            "CharacterTokenizer",
        ),
    ],
)
def test_no_look_alike_stands_in_for_python_code(file, settings, name, given, tmp_path):
    vocabulary = vocabulary_file(tmp_path, [f"{w} 1" for w in WORDS] if "Pho" in name else PIECES)
    (tmp_path / "bpe.codes").write_text("f i 9\n")
    (tmp_path / file).write_text(json.dumps(settings))
    with pytest.raises(EdgeuqError, match=f"{name}.*only as Python code"):
        export_with(tmp_path if given == "folder" else vocabulary, tmp_path)


def test_what_is_guessed_of_a_bare_vocabulary_is_said(tmp_path):
    assumed = export_with(vocabulary_file(tmp_path), tmp_path, preprocess={"max_tokens": 20})[
        0
    ].assumed
    assert any("BERT vocabulary" in line and "lower case" in line for line in assumed)


def spoilt(change):
    def load(*arguments, **options):
        loaded = real(*arguments, **options)
        return change(loaded) or loaded

    real = text_export.load_tokenizer
    return load


def with_step(name, step):
    return lambda loaded: setattr(loaded.tokenizer, name, step)


def framed(pair):
    special = [("[CLS]", 2), ("[SEP]", 3)]
    return processors.TemplateProcessing(single="[CLS] $A [SEP]", pair=pair, special_tokens=special)


@pytest.mark.parametrize(
    ("change", "step"),
    [
        (
            lambda loaded: dataclasses.replace(loaded, truncation_side="left"),
            "cutting of long texts",
        ),
        (with_step("normalizer", normalizers.Lowercase()), "treatment of letter case"),
        (with_step("post_processor", processors.ByteLevel()), "framing with special tokens"),
        (with_step("post_processor", framed("[CLS] $A [SEP] $B [SEP]")), "joining of pairs"),
        (with_step("normalizer", normalizers.Replace("rare", "bad")), "tokenizing of the example"),
    ],
)
def test_a_wrong_setting_stops_the_export_and_is_named(change, step, tmp_path, monkeypatch):
    monkeypatch.setattr(text_export, "load_tokenizer", spoilt(change))
    with pytest.raises(EdgeuqError, match=f"no bundle was written: its {step} differs"):
        export_with(word_tokenizer(model_max_length=24), tmp_path, example=["a rare film"])
    assert not (tmp_path / "m.edgeuq").exists()


def test_a_graph_of_one_length_is_padded_as_its_tokenizer_pads(tmp_path):
    assert export_with(word_tokenizer(), tmp_path, length=12)[0].parity_error < 1e-5
    with pytest.raises(EdgeuqError, match="its padding differs"):
        export_with(word_tokenizer(padding_side="left"), tmp_path, length=12)


def preprocessor(tokenizer, folder, limit):
    tokenizer.save_pretrained(folder)
    roles = {"input_ids": "ids", "token_type_ids": "segment_ids"}
    inputs = [
        ModelInput(name=n, role=r, dtype="int64", shape=("batch", "tokens"))
        for n, r in roles.items()
    ]
    settings = TextSettings(max_tokens=limit, pairs=True, truncation_side=tokenizer.truncation_side)
    return TextPreprocessor(path := folder / "tokenizer.json", path.read_bytes(), settings, inputs)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("limit", [11, 12])
@pytest.mark.parametrize("frame", [None, processors.BertProcessing, processors.RobertaProcessing])
def test_pairs_are_cut_as_transformers_cuts_them(side, limit, frame, tmp_path):
    tokenizer, rng = word_tokenizer(truncation_side=side), np.random.default_rng(limit)
    if frame:
        tokenizer.backend_tokenizer.post_processor = frame(("[SEP]", 3), ("[CLS]", 2))
    # Spaces make a text long in characters alone.
    pairs = [
        tuple(" ".join(rng.choice(WORDS, n)) + " " * rng.choice([0, 60]) for n in lengths)
        for lengths in [*rng.integers(0, 9, (60, 2)), *rng.integers(9, 30, (60, 2)), (40, 40)]
    ]
    prepared = preprocessor(tokenizer, tmp_path, limit)(pairs)
    for at, (first, second) in enumerate(pairs):
        own = tokenizer(
            [first], [second], truncation=True, max_length=limit, return_token_type_ids=True
        )
        for name, found in prepared.feed(slice(at, at + 1)).items():
            assert found.tolist() == own[name], (first, second)
        is_cut = len(tokenizer([first], [second])["input_ids"][0]) > limit
        assert (at in prepared.truncated_rows) == is_cut


@pytest.mark.parametrize("side", ["right", "left"])
def test_pairs_are_cut_as_a_tokenizer_in_python_cuts_them(side, tmp_path):
    tokenizer = BertTokenizerLegacy(
        vocabulary_file(tmp_path), model_max_length=12, truncation_side=side
    )
    pairs = [tuple(sentences([first, second])) for first in range(2, 9) for second in range(2, 9)]
    assert_equals_its_own(tokenizer, tmp_path, pairs)


def test_two_long_texts_do_not_pair_every_piece_that_is_cut_off(tmp_path):
    prepare = preprocessor(word_tokenizer(), tmp_path, 16)
    for encoding in prepare._encode([tuple(sentences([900, 1000]))] * 2):
        assert len(encoding.overflowing) < 10 and set(encoding.ids) <= set(range(len(VOCABULARY)))
