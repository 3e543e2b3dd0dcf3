"""Files from torch.save and safetensors, holding plain torch models."""

import argparse
import collections
import pathlib
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import edgeuq
from edgeuq.errors import EdgeuqError
from edgeuq.export.sources import load_source

NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3))
        self.activation = torch.tanh
        self.out = nn.Linear(width, 3)

    def forward(self, x):
        return self.out(self.activation(self.body(x)))

def wide():
    return Net(9)

if __name__ == "__main__":
    raise RuntimeError("training started")
"""
ROWS = torch.linspace(-2, 2, 20).reshape(5, 4)


@pytest.fixture
def code(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    return tmp_path / "net.py"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.fixture
def net(monkeypatch):
    """The class Net as a training script sees it: in `__main__`."""
    script = types.ModuleType("__main__")
    exec(NET.partition("if __name__")[0], vars(script))
    monkeypatch.setitem(sys.modules, "__main__", script)
    return script.Net


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Dropout(0.2), nn.Linear(6, 3))


def assert_same(source, model):
    torch.testing.assert_close(source.module(ROWS), model.eval()(ROWS), rtol=0, atol=0)


def test_live_module_is_passed_through_untouched():
    model = mlp().double().train()
    source = load_source(model)
    assert source.module is model
    assert (model.training, model[0].weight.dtype) == (True, torch.float64)


def test_whole_model_needs_no_flags(path):
    model = nn.Sequential(mlp(), nn.TransformerEncoderLayer(3, 1, 4))
    torch.save(model, path)
    allowed_before = set(torch.serialization.get_safe_globals())
    source = load_source(str(path))
    assert (source.description, source.form) == ("model.pt", "pickle")
    assert set(torch.serialization.get_safe_globals()) == allowed_before
    assert_same(source, model)


def test_format_of_torch_before_1_6(path, code, net):
    model = net()
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False)
    assert_same(load_source(path, code=code), model)
    # It stores a whole model's source code too, which torch's restricted reader cannot skip.
    model = mlp()
    torch.save(model, path, _use_new_zipfile_serialization=False)
    with pytest.raises(EdgeuqError, match="--trust-pickle"):
        load_source(path)
    assert_same(load_source(path, trust_pickle=True), model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_load_as_float32(path, dtype):
    model = mlp().to(dtype)
    torch.save(model, path)
    assert_same(load_source(path), model.float())


def test_model_saved_on_cuda_loads_on_a_cpu(path, monkeypatch):
    model = mlp()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        torch.save(model, path)
    assert b"cuda:0" in path.read_bytes()
    assert_same(load_source(path), model)


def test_data_parallel_is_unwrapped_at_any_depth(path):
    model = mlp()
    torch.save(nn.DataParallel(nn.Sequential(nn.DataParallel(model))), path)
    source = load_source(path)
    assert "0.0.weight" in source.module.state_dict()
    assert_same(source, model)


@pytest.mark.parametrize("trust", [False, True])
def test_class_from_a_script_is_named_then_supplied(path, code, net, trust):
    model = net()
    torch.save(model, path)
    del sys.modules["__main__"].Net
    with pytest.raises(EdgeuqError, match=r"__main__\.Net.*--code FILE\.py"):
        load_source(path, trust_pickle=trust)
    assert_same(load_source(path, code=code, trust_pickle=trust), model)


def test_pickle_that_calls_a_function_runs_only_when_trusted(path, code, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return __import__("os").makedirs, (str(tmp_path / "made"),)

    torch.save({"model": mlp(), "extra": MakesFolder()}, path)
    with pytest.raises(EdgeuqError, match=r"would run os\.makedirs.*--trust-pickle"):
        load_source(path, code=code)
    assert not (tmp_path / "made").exists()
    load_source(path, trust_pickle=True)
    assert (tmp_path / "made").exists()


def test_bare_weights_say_what_is_missing(path):
    torch.save(mlp().state_dict(), path)
    (path.parent / "config.json").write_text('{"learning_rate": 0.1}')
    with pytest.raises(EdgeuqError, match=r"--code FILE\.py --model CLASS.*--model HUB_ID"):
        load_source(path)


@pytest.mark.parametrize(
    ("name", "width"), [(None, 6), ("Net", 6), ("wide", 9), ("Net(5)", 5), ("Net(width=7)", 7)]
)
def test_model_names_a_class_or_factory(path, code, net, name, width):
    model = net(width)
    torch.save(model.state_dict(), path)
    assert_same(load_source(path, code=code, model=name), model)


def test_model_names_an_installed_class(tmp_path):
    model = nn.Linear(4, 2)
    save_file(model.state_dict(), tmp_path / "w.safetensors")
    assert_same(load_source(tmp_path / "w.safetensors", model="torch.nn.Linear(4, 2)"), model)


@pytest.mark.parametrize(
    ("name", "message"),
    [("Nett", "one of: Net"), ("Net(1, 2)", "Cannot build"), ("torch.Size", "gave a Size")],
)
def test_wrong_model_flag(path, code, net, name, message):
    torch.save(net().state_dict(), path)
    with pytest.raises(EdgeuqError, match=message):
        load_source(path, code=code, model=name)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "model.", "net._orig_mod.module."])
def test_prefixes_are_stripped(path, code, net, prefix):
    model = net()
    torch.save({prefix + key: value for key, value in model.state_dict().items()}, path)
    assert_same(load_source(path, code=code), model)


@pytest.mark.parametrize("key", ["state_dict", "model_state_dict", "whatever"])
def test_trainer_checkpoint(path, code, net, key):
    model = net(8)
    optimizer = torch.optim.Adam(model.parameters())
    model(ROWS).sum().backward()
    optimizer.step()
    checkpoint = {
        key: model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "hyper_parameters": argparse.Namespace(width=8, data=pathlib.Path("data")),
        "best": np.float64(0.9),
        "history": collections.defaultdict(list, loss=[np.ones(2, np.float32)]),
        "random_state": np.random.get_state(),
        "version": torch.__version__,
    }
    torch.save(checkpoint, path)
    assert_same(load_source(path, code=code), model)


def test_lightning_checkpoint_without_lightning(path, code, net, monkeypatch):
    model = net(8)
    with monkeypatch.context() as patch:
        lightning = types.ModuleType("lightning_fabric")
        exec("class AttributeDict(dict): pass", vars(lightning))
        patch.setitem(sys.modules, lightning.__name__, lightning)
        checkpoint = {
            "state_dict": nn.ModuleDict({"model": model}).state_dict(),
            "callbacks": {"ModelCheckpoint": {"best_k_models": {"a.ckpt": torch.tensor(0.1)}}},
            "hyper_parameters": lightning.AttributeDict(width=8, learning_rate=0.1),
        }
        torch.save(checkpoint, path)
    assert_same(load_source(path, code=code), model)


def test_model_saved_beside_newer_weights_takes_them(path):
    trained = mlp()
    torch.save({"model": mlp(), "state_dict": trained.state_dict()}, path)
    assert_same(load_source(path), trained)


def test_several_models_are_not_guessed_between(path):
    torch.save({"teacher": mlp(), "student": mlp()}, path)
    with pytest.raises(EdgeuqError, match="several models, under student, teacher"):
        load_source(path)


def test_mismatch_lists_the_keys(path, code, net):
    weights = net().state_dict()
    weights["head.bias"] = weights.pop("out.bias")
    weights["out.weight"] = torch.zeros(2, 6)
    torch.save(weights, path)
    with pytest.raises(EdgeuqError) as raised:
        load_source(path, code=code)
    expected = "missing: out.bias; unexpected: head.bias; wrong shape: out.weight is [2, 6], not"
    assert expected in str(raised.value)


@pytest.mark.parametrize("text", ["1 / 0", "raise SystemExit(2)", "def ("])
def test_code_that_fails_to_import(path, code, text):
    torch.save(mlp(), path)
    code.write_text(text)
    with pytest.raises(EdgeuqError, match=r"Importing .*net\.py failed"):
        load_source(path, code=code)


@pytest.mark.parametrize("name", ["modle.pt", "model.ptt", "runs/best", "out/net.onnx", "./best"])
def test_mistyped_path_is_not_sent_to_the_hub(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(EdgeuqError, match="does not exist"):
        load_source(name)


@pytest.mark.parametrize(
    "write",
    [
        torch.save,
        lambda weights, path: torch.save(weights, path, _use_new_zipfile_serialization=False),
        save_file,
    ],
)
def test_truncated_file(path, write):
    write(mlp().state_dict(), path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(EdgeuqError, match="truncated"):
        load_source(path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_text("text,label\nfine,1\n"), "not a model file"),
        (lambda path: zipfile.ZipFile(path, "w").close(), "not a model file"),
        (lambda path: path.write_text("version https://git-lfs.github.com"), "git lfs pull"),
        (lambda path: torch.save(ROWS, path), "holds a Tensor with no model"),
        (lambda path: path.mkdir(), "no model's config.json"),
    ],
)
def test_foreign_file(path, write, message):
    write(path)
    with pytest.raises(EdgeuqError, match=message):
        load_source(path)


def test_every_set_of_weights_that_fits_is_named_and_can_be_chosen(path, code, net):
    plain, averaged = net(), net()
    ema = torch.optim.swa_utils.AveragedModel(averaged).state_dict()
    torch.save({"model_ema": ema, "model": plain.state_dict(), "critic": mlp().state_dict()}, path)
    source = load_source(path, code=code)
    assert_same(source, plain)
    (assumed,) = source.assumed
    assert assumed.what == "the weights under 'model', of those that fit: model_ema, model"
    chosen = load_source(path, code=code, weights="model_ema")
    assert_same(chosen, averaged)
    assert chosen.assumed == ()
    with pytest.raises(EdgeuqError, match="one of: critic, model, model_ema"):
        load_source(path, code=code, weights="ema")
    with pytest.raises(EdgeuqError, match="--weights is for a file of weights"):
        load_source(plain, weights="model")


def test_an_average_inside_one_state_dict_can_be_chosen(path, code, net):
    both = nn.ModuleDict({"model": net(), "ema": net()})
    torch.save({"state_dict": both.state_dict()}, path)
    with pytest.raises(EdgeuqError, match="state_dict/model and state_dict/ema; --weights"):
        load_source(path, code=code)
    assert_same(load_source(path, code=code, weights="state_dict/ema"), both["ema"])


@pytest.mark.parametrize(
    ("stored", "is_guess"),
    [
        ({"class_to_idx": {"2": 2, "1": 0, "10": 1}}, False),
        ({"idx_to_class": {2: 2, 0: 1, 1: 10}}, False),
        ({"hyper_parameters": {"id2label": {"0": "1", "1": "10", "2": "2"}}}, False),
        ({"classes": ["1", "10", "2"]}, True),
    ],
)
def test_labels_saved_with_the_weights(path, stored, is_guess):
    torch.save({"model": mlp()} | stored, path)
    labels = load_source(path).labels
    assert (labels.names, bool(labels.assumed)) == (("1", "10", "2"), is_guess)


def test_the_choice_of_weights_and_the_labels_reach_the_bundle(path, run_cli):
    saved = {"model": mlp(), "model_ema": mlp().eval(), "class_to_idx": {"1": 0, "10": 1, "2": 2}}
    torch.save(saved, path)
    printed = " ".join(run_cli("export", path).stdout.split())
    assert (
        "under 'model', of those that fit: model, model_ema; change that with --weights" in printed
    )
    assert "--weights" not in run_cli("export", path, "--weights", "model_ema", "--force").stdout
    scores = edgeuq.load("model.edgeuq").score(ROWS.numpy())
    assert scores.labels == ("1", "10", "2")
    np.testing.assert_allclose(scores.samples[:, 0], saved["model_ema"](ROWS).detach(), atol=1e-5)


def test_a_factory_is_given_the_weights_number_of_classes(path, code):
    code.write_text(
        "from torch import nn\nmake = lambda num_classes=1000: nn.Linear(4, num_classes)"
    )
    model = nn.Linear(4, 3)
    torch.save(model.state_dict(), path)
    assert_same(load_source(path, code=code, model="make"), model)
