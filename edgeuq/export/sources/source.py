"""A trained model as loaded from wherever the user keeps it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError
from edgeuq.export.assumptions import Assumption
from edgeuq.modalities.tabular.cells import Categories


class Fitted(Protocol):
    def predict(self, *arguments: Any, **options: Any) -> Any: ...


Model = str | os.PathLike[str] | torch.nn.Module | Fitted  # as a user gives it

# By argument name, which ATen's dropout, recurrent and attention operators share.
INFERENCE_ARGUMENTS = {"train": False, "dropout_p": 0.0}


class StoredLabels(NamedTuple):
    """The classes' names as the source gives them, in the order of its outputs."""

    names: tuple[str, ...]
    assumed: tuple[Assumption, ...] = ()  # in taking them for that


class TextRules(NamedTuple):
    """What the source's library does to a text, beyond what its tokenizer's files say."""

    max_tokens: int | None = None
    lowercase: bool = False
    pairs: bool = True
    prompt: str = ""
    strip: bool = False


class OwnTransform(NamedTuple):
    """timm's or torchvision's steps from a Pillow image to a tensor."""

    steps: Any
    guess: Assumption | None = None  # where they are the architecture's, not these weights' own


@dataclass(frozen=True, kw_only=True)
class Estimator:
    """A fitted model of scikit-learn, XGBoost, LightGBM or CatBoost."""

    library: str
    predict: Callable[[Any], Array]  # from a frame like `example` to [rows, outputs]
    example: Any  # a pandas frame of the columns that the model takes
    columns: tuple[Any, ...]  # those that its graph takes, in order
    is_named: bool  # whether their names are the model's or the user's, and not just numbers
    categories: tuple[Categories, ...] = ()  # that the library codes, before its graph


@dataclass(frozen=True, kw_only=True)
class Source:
    """Exactly one of `module` and `onnx_path` is set."""

    description: str  # for the manifest: a hub id, a file's name or a class name; never a path
    form: str  # "transformers", "pickle", "state-dict", "torchscript", "pt2", "onnx", ...
    # Runs eagerly and can be traced by torch.export. A live module is passed through untouched;
    # a loaded one is float32 and on the CPU.
    module: torch.nn.Module | None = None
    onnx_path: Path | None = None
    # The model as it was saved, where `module` is a conversion of it: parity is checked on this.
    original: Callable[..., Any] | None = None
    config: Any = None  # a Transformers config, where there is one
    assets: str | None = None  # the hub id or folder that may hold a tokenizer or image processor
    example: tuple[torch.Tensor, ...] | None = None  # inputs that the source itself carries
    labels: StoredLabels | None = None  # they go before those of `config`
    texts: TextRules = TextRules()  # noqa: RUF009
    transform: OwnTransform | None = None
    assumed: tuple[Assumption, ...] = ()
    output_kind: str | None = None  # as --output-kind takes it, where the source says
    estimator: Estimator | None = None  # that `onnx_path` was converted from


def batch_statistics_error(name: str) -> EdgeuqError:
    return EdgeuqError(
        f"{name} runs BatchNorm in training mode, so a row's result would depend on its batch. "
        "Call model.eval() before tracing or exporting it, and save it again."
    )
