"""A SetFit model: a sentence encoder, its pooling and its head, as one module."""

import math
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError
from edgeuq.export.sources.files import find_file, read_json
from edgeuq.export.sources.libraries import explained, needs_package, quiet_transformers
from edgeuq.export.sources.pickles import trust_remedy
from edgeuq.export.sources.pretrained import default_prompt, load_config
from edgeuq.export.sources.source import Source, StoredLabels, TextRules
from edgeuq.export.sources.weights import refuse_mismatch

HEAD_FILE = "model_head.pkl"
_KEEPS_SPACES = [5, 4]  # earlier versions of sentence-transformers strip each text
# From states of [rows, tokens, units] and a mask of [rows, tokens, 1], in the order of joining.
_POOLS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -1e4).amax(1),
    "mean": lambda states, mask: (states * mask).sum(1) / mask.sum(1),
    "mean_sqrt_len_tokens": lambda states, mask: (states * mask).sum(1) / mask.sum(1).sqrt(),
    "weightedmean": lambda states, mask: _POOLS["mean"](states, mask * mask.cumsum(1)),
    "lasttoken": lambda states, mask: _POOLS["mean"](
        states, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    ),
}
_OLDER_NAMES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}
_OLDER_NAMES |= {"weightedmean": "weightedmean_tokens"}

_REGRESSIONS = ("LogisticRegression", "LogisticRegressionCV")
_ONE_EACH = ("OneVsRestClassifier", "MultiOutputClassifier")
_RECORDS = (*_REGRESSIONS, *_ONE_EACH, "LabelBinarizer")


class SentenceClassifier(nn.Module):
    def __init__(self, body: nn.Module, pools: Sequence[str], head: nn.Module) -> None:
        super().__init__()
        self.body, self.pools, self.head = body, pools, head

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        states = self.body(input_ids=input_ids, attention_mask=attention_mask)[0]
        mask = attention_mask[..., None].to(states.dtype)
        return self.head(torch.cat([_POOLS[name](states, mask) for name in self.pools], dim=1))


class _UnitLength(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=1)


class _FirstUnits(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, vectors: Tensor) -> Tensor:
        return vectors[:, : self.count]


def load_setfit(location: str, description: str, head_file: Path, *, trust_pickle: bool) -> Source:
    head, classes = load_head(head_file, trust=trust_pickle)
    settings = read_json(location, "config_setfit.json")
    with explained(f"Cannot load the body of {description}", "Save it again with save_pretrained."):
        listing = read_json(location, "modules.json")
        steps = [(each["type"].rpartition(".")[2], each["path"]) for each in listing]
        if [kind for kind, _ in steps[:2]] != ["Transformer", "Pooling"] or steps[0][1]:
            raise _not_reproduced(description, "a body other than a Transformer and its Pooling")
        pooling, prompt = (
            read_json(location, f"{steps[1][1]}/config.json"),
            default_prompt(location),
        )
        if prompt and not pooling.get("include_prompt", True):
            raise _not_reproduced(description, "a prompt that its pooling leaves out")
        layers = [_layer(location, *step, description) for step in steps[2:]]
        own = read_json(location, "config_sentence_transformers.json")
        layers += [_FirstUnits(kept)] if (kept := own.get("truncate_dim")) else []
        layers += [_UnitLength()] if settings.get("normalize_embeddings") else []
        pools = _pools(pooling)
        body = _body(location, description)
    texts = read_json(location, "sentence_bert_config.json")
    version = own.get("__version__", {}).get("sentence_transformers", "0")
    strips = [*map(int, re.findall(r"\d+", version))] < _KEEPS_SPACES
    return Source(
        description=description,
        form="setfit",
        module=SentenceClassifier(body, pools, nn.Sequential(*layers, head)).eval(),
        config=body.config,
        assets=location,
        labels=_labels(settings.get("labels"), classes),
        texts=TextRules(
            texts.get("max_seq_length"),
            bool(texts.get("do_lower_case")),
            pairs=False,
            prompt=prompt,
            strip=strips,
        ),
    )


def _body(location: str, description: str) -> Any:
    with quiet_transformers():
        import transformers

        config = load_config(location)
        loader = transformers.AutoModel
        if config.is_encoder_decoder:
            loader = transformers.AutoModelForTextEncoding
        body, report = loader.from_pretrained(
            location, config=config, dtype=torch.float32, output_loading_info=True
        )
    missing = [key for key in report["missing_keys"] if not key.startswith("pooler.")]
    refuse_mismatch(description, type(body).__name__, missing=missing)
    return body


def _pools(settings: dict[str, Any]) -> list[str]:
    named = settings.get("pooling_mode") or [
        name for name in _POOLS if settings.get(f"pooling_mode_{_OLDER_NAMES.get(name, name)}")
    ]
    names = [named] if isinstance(named, str) else list(named)
    if not names or not set(names) <= _POOLS.keys():
        raise ValueError(f"its pooling is not one of {', '.join(_POOLS)}")
    return names


def _layer(location: str, kind: str, folder: str, description: str) -> nn.Module:
    if kind == "Normalize":
        return _UnitLength()
    settings = read_json(location, f"{folder}/config.json")
    package, _, activation = settings.get("activation_function", "").rpartition(".")
    if kind != "Dense" or settings.get("use_residual") or not package.startswith("torch.nn."):
        raise _not_reproduced(description, f"the step {folder}")
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
    dense = nn.Sequential(OrderedDict(linear=linear, activation=getattr(nn, activation)()))
    if file := find_file(location, f"{folder}/model.safetensors"):
        from safetensors.torch import load_file

        dense.load_state_dict(load_file(file))
    elif file := find_file(location, f"{folder}/pytorch_model.bin"):
        dense.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    else:
        raise ValueError(f"{folder} has no weights")
    return dense


def _labels(names: list[str] | None, classes: list[Any] | None) -> StoredLabels:
    """A head that was fitted to texts has its own order, whatever the config's list says."""
    if classes is None:
        return StoredLabels(tuple(names or ()))
    are_positions = names and all(each in range(len(names)) for each in classes)
    return StoredLabels(
        tuple(str(names[int(c)] if names and are_positions else c) for c in classes)
    )


def _not_reproduced(name: str, what: str) -> EdgeuqError:
    return EdgeuqError(
        f"{name} has {what}, which is not reproduced here. Wrap it in a module of your own that "
        "takes token ids, and export that."
    )


def load_head(path: Path, *, trust: bool) -> tuple[nn.Module, list[Any] | None]:
    """The layer, and the classes that it was fitted to if it knows them."""
    with explained(f"Cannot read {path}", "It may be truncated: copy or save it again."):
        if trust:
            with needs_package("joblib", "Reading a SetFit head"):
                import joblib
            head = joblib.load(path)
        else:
            with path.open("rb") as file:
                head = _RecordReader(file, path).load()
        return _as_layer(head, path)


def _as_layer(head: Any, path: Path) -> tuple[nn.Module, list[Any] | None]:
    kind = type(head).__name__
    if kind == "SetFitHead":
        divisor = head.temperature + head.eps
        weight = head.linear.weight.detach().numpy()
        bias = 0 if head.linear.bias is None else head.linear.bias.detach().numpy()
        layer = _linear(weight / divisor, np.divide(bias, divisor))
        return (nn.Sequential(layer, nn.Sigmoid()) if head.multitarget else layer), None
    parts = head.estimators_ if kind in _ONE_EACH else [head]
    if others := {type(each).__name__ for each in parts}.difference(_REGRESSIONS):
        raise _other_head(path, min(others))
    weight = np.vstack([each.coef_ for each in parts])
    bias = np.hstack([np.resize(each.intercept_, len(each.coef_)) for each in parts])
    targets = getattr(getattr(head, "label_binarizer_", None), "y_type_", "")
    if kind == "MultiOutputClassifier" or targets == "multilabel-indicator":
        if len(weight) != len(parts):
            raise _other_head(path, f"{kind} of several classes each")
        return nn.Sequential(_linear(weight, bias), nn.Sigmoid()), None
    # Before scikit-learn 1.8, these two settings chose between a softmax and a sigmoid each.
    form = getattr(head, "multi_class", "auto")
    classes = head.classes_.tolist()
    if len(weight) == 1:
        sides = np.array([-1, 1]) * (1 if form == "multinomial" else 0.5)
        return _linear(sides[:, None] * weight, sides * bias), classes
    if kind in _ONE_EACH or form == "ovr" or head.solver == "liblinear":
        return nn.Sequential(_linear(weight, bias), _SharesOfSigmoids()), classes
    return _linear(weight, bias), classes


class _SharesOfSigmoids(nn.Module):
    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        return nn.functional.logsigmoid(scores).softmax(dim=1)


def _linear(weight: Array, bias: Array) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight))
    layer.weight.data = torch.tensor(weight, dtype=torch.float32)
    layer.bias.data = torch.tensor(np.resize(bias, len(weight)), dtype=torch.float32)
    return layer


def _other_head(path: Path, kind: str) -> EdgeuqError:
    return EdgeuqError(
        f"{path} holds a {kind}, which cannot become a layer. Train SetFit with its logistic "
        "regression or its differentiable head."
    )


class _ArrayHeader:
    """joblib pickles this description, and writes the array's bytes straight after it."""


class _RecordReader(pickle._Unpickler):
    """Builds empty stand-ins for scikit-learn's classes, which then only hold their numbers."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self._file, self._path = file, path

    def find_class(self, module: str, name: str) -> Any:
        match module.replace("numpy.core", "numpy._core").split("."), name:
            case ["sklearn", *_], _ if name in _RECORDS:
                return type(name, (), {})
            case ["sklearn", *_], _:
                raise _other_head(self._path, name)
            case ["joblib", "numpy_pickle"], "NumpyArrayWrapper":
                return type(name, (_ArrayHeader,), {})
            case ["numpy"], "ndarray":
                return None  # only named, as the class of what follows
            case ["numpy"], "dtype":
                return np.dtype
            case ["numpy", "_core", "multiarray"], "scalar":
                return lambda dtype, data: np.frombuffer(data, dtype)[0]
        raise EdgeuqError(f"Opening {self._path} would run {module}.{name}. {trust_remedy()}")

    def _build(self) -> None:
        reader: Any = self
        reader.load_build()
        if isinstance(reader.stack[-1], _ArrayHeader):
            reader.stack[-1] = self._array(reader.stack[-1])

    def _array(self, stored: Any) -> Array:
        if stored.dtype.hasobject:
            raise EdgeuqError(f"{self._path} holds an array of Python objects. {trust_remedy()}")
        if getattr(stored, "numpy_array_alignment_bytes", None):
            self._file.read(self._file.read(1)[0])
        data = self._file.read(math.prod(stored.shape) * stored.dtype.itemsize)
        array: Array = np.frombuffer(data, stored.dtype).reshape(stored.shape, order=stored.order)
        return array

    dispatch = pickle._Unpickler.dispatch | {pickle.BUILD[0]: _build}  # type: ignore[assignment]
