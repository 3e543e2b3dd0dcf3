"""TorchScript and .pt2 sources are traced again, and compared with the model they came from."""

import copy
import fractions
import io
import zipfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.overrides import TorchFunctionMode

from edgeuq.errors import EdgeuqError
from edgeuq.export.sources import load_source

pytestmark = pytest.mark.filterwarnings("ignore")


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout2d(0.1), nn.MaxPool2d(2)
        )
        self.drop = nn.Dropout(0.25)
        self.hidden = nn.Linear(36, 36)
        self.out = nn.Linear(36, 3)
        self.features[1].running_mean.normal_()

    def forward(self, pixels):
        x = self.features(pixels)
        x = self.drop(x.view(x.size(0), -1))
        x = x + self.drop(self.hidden(x))
        return F.log_softmax(self.out(F.dropout(x, 0.4, self.training)), dim=1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 4)
        self.lstm = nn.LSTM(4, 5, num_layers=2, dropout=0.5, batch_first=True)
        self.drop = nn.Dropout(0.3)
        self.out = nn.Linear(5, 2)

    def forward(self, ids, mask):
        states, _ = self.lstm(self.words(ids))
        weights = mask.to(states.dtype).unsqueeze(-1)
        return {"logits": self.out(self.drop((states * weights).sum(1) / weights.sum(1)))}


class SizeArithmetic(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.norm = nn.BatchNorm1d(8)
        self.offset = torch.randn(8)

    def forward(self, x):
        rows, width = x.shape
        x = x.reshape(rows * 2, width // 2)
        for layer in self.layers:
            x = torch.tanh(layer(x)) * 0.5
        x = self.norm(x.reshape(rows, width)) / width**0.5 + self.offset
        return F.dropout(x, 0.2, self.training), x.argmax(1)


def images(rows):
    return (torch.randn(rows, 1, 8, 8),)


def texts(rows):
    return torch.randint(20, (rows, 6)), torch.ones(rows, 6, dtype=torch.int64)


def numbers(rows):
    return (torch.randn(rows, 8),)


MODELS = {
    "cnn": (Cnn, images, [0.1, 0.25, 0.25, 0.4]),
    "lstm": (Recurrent, texts, [0.3]),
    "sizes": (SizeArithmetic, numbers, [0.2]),
}


def any_batch(inputs):
    return [{0: Dim.DYNAMIC} for _ in inputs]


def save(form, model, inputs, path):
    if form == "scripted":
        torch.jit.script(model).save(path)
    elif form == "traced":
        torch.jit.trace(model, inputs, strict=False, check_trace=False).save(path)
    else:
        shapes = any_batch(inputs) if form == "dynamic" else None
        torch.export.save(torch.export.export(model, inputs, dynamic_shapes=shapes), path)
    return path


def retrace(module, inputs):
    return torch.export.export(module.eval(), inputs, dynamic_shapes=any_batch(inputs))


def dropouts(program):
    return [node for node in program.graph.nodes if "dropout" in str(node.target)]


class DropoutRates(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.rates = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if "dropout" in str(func):
            self.rates.append(args[1])
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("kind", "form"),
    [(kind, form) for kind in MODELS for form in ("scripted", "traced")]
    + [("cnn", "static"), ("lstm", "static"), ("cnn", "dynamic"), ("sizes", "dynamic")],
)
def test_saved_graph_keeps_its_dropout_and_takes_any_batch(kind, form, tmp_path):
    build, inputs, rates = MODELS[kind]
    model = build().eval()
    source = load_source(save(form, model, inputs(2), tmp_path / "model.pt2"))

    program = retrace(source.module, inputs(4))
    with DropoutRates() as eager:
        source.module(*inputs(2))

    assert [node.args[1] for node in dropouts(program)] == eager.rates == rates
    retraced = program.module()
    for rows in (1, 3, 7):
        batch = inputs(rows)
        for run in (retraced, source.module, source.original or source.module):
            torch.testing.assert_close(run(*batch), model(*batch))


@pytest.mark.parametrize("form", ["scripted", "traced", "static"])
def test_dropout_keeps_its_module_path(form, tmp_path):
    source = load_source(save(form, Cnn().eval(), images(2), tmp_path / "model.pt2"))
    nodes = dropouts(retrace(nn.Sequential(copy.deepcopy(source.module)), images(2)))
    paths = [[*node.meta["nn_module_stack"].values()][-1][0] for node in nodes]
    assert paths[:3] == ["0.features.3", "0.drop", "0.drop"]


@pytest.mark.parametrize("form", ["scripted", "traced", "static"])
def test_dropout_saved_in_training_mode_is_turned_off(form, tmp_path):
    model = Recurrent().train()
    source = load_source(save(form, model, texts(2), tmp_path / "model.pt2"))
    batch = texts(3)
    for run in (source.module, source.original or source.module):
        torch.testing.assert_close(run(*batch), model.eval()(*batch))


@pytest.mark.parametrize("form", ["traced", "static"])
def test_batch_statistics_are_refused(form, tmp_path):
    with pytest.raises(EdgeuqError, match=r"BatchNorm in training mode.*model\.eval\(\)"):
        load_source(save(form, Cnn().train(), images(2), tmp_path / "model.pt2"))


def test_scripted_transformer_layer_keeps_its_dropout_without_gradients():
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.2, batch_first=True).eval()
    source, batch = load_source(torch.jit.script(layer)), torch.randn(3, 5, 8)
    with torch.no_grad(), DropoutRates() as eager:
        found = source.module(batch)
    assert eager.rates == [0.2] * 3
    torch.testing.assert_close(found, layer(batch))


@pytest.mark.parametrize("padding", [1, "same"])
def test_traced_convolution_translates_to_onnx(padding):
    model, batch = nn.Conv2d(1, 2, 3, padding=padding), images(3)
    source = load_source(torch.jit.trace(model, images(2)))
    translated = torch.onnx.export(retrace(source.module, images(2)), verbose=False)
    torch.testing.assert_close(translated.call_reference(*batch)[0], model(*batch))


def test_live_script_module_is_left_in_training_mode():
    model = Cnn()
    script = torch.jit.script(model)
    source = load_source(script)
    batch = images(3)
    assert script.training
    torch.testing.assert_close(source.module(pixels=batch[0]), model.eval()(*batch))


@pytest.mark.parametrize("form", ["traced", "dynamic"])
def test_saved_transformer_takes_any_batch_and_length(form, tmp_path):
    from transformers import BertConfig, BertForSequenceClassification

    class Logits(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
            config = BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
            self.bert = BertForSequenceClassification(config)

        def forward(self, input_ids, attention_mask):
            return self.bert(input_ids, attention_mask).logits

    def padded(rows, length):
        mask = torch.ones(rows, length, dtype=torch.int64)
        mask[0, -2:] = 0
        return torch.randint(20, (rows, length)), mask

    model, path = Logits().eval(), tmp_path / "model.pt2"
    shapes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * 2
    if form == "traced":
        save(form, model, padded(2, 6), path)
    else:
        torch.export.save(torch.export.export(model, padded(2, 6), dynamic_shapes=shapes), path)

    program = torch.export.export(load_source(path).module, padded(4, 5), dynamic_shapes=shapes)

    assert len(dropouts(program)) == 4
    for batch in (padded(1, 4), padded(3, 9), padded(7, 5)):
        torch.testing.assert_close(program.module()(*batch), model(*batch))


def test_program_exported_from_one_row_with_keywords(tmp_path):
    model, (pixels,) = Cnn().eval(), images(1)
    torch.export.save(torch.export.export(model, (), {"pixels": pixels}), tmp_path / "model.pt2")
    source = load_source(tmp_path / "model.pt2")
    batch = images(7)
    torch.testing.assert_close(source.example, (pixels,))
    torch.testing.assert_close(retrace(source.module, images(2)).module()(*batch), model(*batch))


def test_program_tied_to_its_batch_size_is_refused(tmp_path):
    class Tied(nn.Module):
        def forward(self, x):
            return x.reshape(x.shape[0] * 2, 4).softmax(1).reshape(-1, 8)

    with pytest.raises(EdgeuqError, match=r"only runs on batches of 2.*dynamic_shapes"):
        load_source(save("static", Tied(), numbers(2), tmp_path / "model.pt2"))


def test_program_that_pickles_other_classes_needs_trust(tmp_path):
    plain = save("static", nn.Linear(8, 2), numbers(2), tmp_path / "plain.pt2")
    inputs = io.BytesIO()
    torch.save((numbers(2), {"note": fractions.Fraction(1, 2)}), inputs)
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(tmp_path / "odd.pt2", "w") as new:
        for entry in old.namelist():
            new.writestr(entry, inputs.getvalue() if "sample_inputs" in entry else old.read(entry))

    with pytest.raises(EdgeuqError, match=r"would run fractions\.Fraction.*--trust-pickle"):
        load_source(tmp_path / "odd.pt2")
    assert load_source(tmp_path / "odd.pt2", trust_pickle=True).form == "pt2"
