"""SetFit's `model_head.pkl`, as a layer. A logistic regression is read without running any code."""

import math
import pickle
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import nn

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError
from edgeuq.export.sources.libraries import explained, needs_package
from edgeuq.export.sources.pickles import trust_remedy

_REGRESSIONS = ("LogisticRegression", "LogisticRegressionCV")
_ONE_EACH = ("OneVsRestClassifier", "MultiOutputClassifier")
_RECORDS = (*_REGRESSIONS, *_ONE_EACH, "LabelBinarizer")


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
