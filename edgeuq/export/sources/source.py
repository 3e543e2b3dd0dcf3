"""A trained model as loaded from wherever the user keeps it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Model = str | os.PathLike[str] | torch.nn.Module  # as a user gives it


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
