"""What a pickle may name without --trust-pickle: layers, configs and inert records."""

import importlib
import pkgutil
import sys
from collections import OrderedDict
from contextlib import ExitStack
from functools import partial
from pickle import UnpicklingError
from types import ModuleType
from typing import Any

import numpy as np
import torch

_LAYER_PACKAGES = (
    "timm.layers.",
    "timm.models.",
    "torch.nn.",
    "torchvision.models.",
    "torchvision.ops.",
    "transformers.activations.",
    "transformers.configuration_utils.",
    "transformers.modeling_",
    "transformers.models.",
    "transformers.pytorch_utils.",
)
_ACTIVATIONS = {
    *("elu", "gelu", "hardswish", "hardtanh", "leaky_relu", "log_softmax", "mish", "relu"),
    *("relu6", "selu", "sigmoid", "silu", "softmax", "softplus", "tanh"),
}
_RECORDS = {
    *(f"builtins.{name}" for name in ("dict", "float", "frozenset", "int", "list", "slice")),
    *(f"datetime.{name}" for name in ("date", "datetime", "timedelta", "timezone")),
    *(f"torch.nn.functional.{name}" for name in _ACTIVATIONS),
    *(f"torch._C._nn.{name}" for name in _ACTIVATIONS),
    "argparse.Namespace",
    "functools.partial",
    "kernels._internals.layer.mode.Mode",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy.dtype",
    "numpy.ndarray",
    "torch.nn.utils.spectral_norm.SpectralNorm",
    "torch.nn.utils.spectral_norm.SpectralNormLoadStateDictPreHook",
    "torch.nn.utils.spectral_norm.SpectralNormStateDictHook",
    "torch.nn.utils.weight_norm.WeightNorm",
    "torch.nn.modules.module._WrappedHook",
    "torch.torch_version.TorchVersion",
    "transformers.generation.configuration_utils.GenerationConfig",
    "types.SimpleNamespace",
}
# NumPy's pickles build these without naming them.
UNNAMED = [type(np.dtype(code)) for code in "?bBhHiIlLqQefdUS"]


def allowed_object(name: str, code: ModuleType | None, scope: ExitStack) -> Any | None:
    """What the pickle gets for `name`, or None if it may not have it."""
    name = name.replace("numpy.core.", "numpy._core.")
    if name in _RECORDS:
        return _imported(name)
    if name.startswith(_LAYER_PACKAGES):
        found = _imported(name)
        return found if _is_layer_or_config(found) else None
    return _stand_in(name, scope) or (users_class(name, code) if code else None)


def users_class(name: str, code: ModuleType) -> type | None:
    """A class of the --code file, whatever that file was called when the model was saved."""
    module_name, _, class_name = name.rpartition(".")
    imported = None if module_name == "__main__" else sys.modules.get(module_name)
    for module in (imported, code):
        found = getattr(module, class_name, None)
        if isinstance(found, type) and (
            found.__module__ == code.__name__ or issubclass(found, torch.nn.Module)
        ):
            return found
    return None


def _stand_in(name: str, scope: ExitStack) -> Any | None:
    """A harmless substitute for something that is common in checkpoints, but too able."""
    match name.split("."):
        case ["lightning" | "lightning_fabric" | "pytorch_lightning", *_, "AttributeDict"]:
            return OrderedDict
        case ["collections", "defaultdict"]:
            return lambda *_: {}
        case ["pathlib", *_, "PosixPath" | "WindowsPath" | "PurePosixPath" | "PureWindowsPath"]:
            return lambda *parts: "/".join(parts)
        case ["builtins", "getattr"]:
            return _torch_activation
        case ["torch", *_, "_VariableFunctionsClass"]:
            return _TorchFunctions
        case ["kernels", *_, "_rebuild_kernel_func"]:
            return partial(_kernel_function, scope)
    return None


class _TorchFunctions:
    """`self.act = torch.tanh` is pickled as a getattr on the class that this replaces."""


def _torch_activation(owner: object, name: str) -> Any:
    if owner is not _TorchFunctions or name not in _ACTIVATIONS:
        raise UnpicklingError(f"it would run getattr(..., {name!r})")
    return getattr(torch, name)


def _kernel_function(scope: ExitStack, module_name: str, name: str) -> torch.nn.Module:
    """Transformers wraps some functions, such as rotary embedding, in layers of unnamed classes."""
    is_allowed = module_name.startswith("transformers.models.")
    found = getattr(importlib.import_module(module_name), name) if is_allowed else None
    if not isinstance(found, torch.nn.Module):
        raise UnpicklingError(f"it would run {module_name}.{name}")
    scope.enter_context(torch.serialization.safe_globals([(type(found), f"{module_name}.{name}")]))
    return type(found)()


def _imported(name: str) -> Any | None:
    try:
        return pkgutil.resolve_name(":".join(name.rsplit(".", 1)))
    except (ImportError, AttributeError, ValueError):
        return None


def _is_layer_or_config(found: object) -> bool:
    # Judged by where it is defined, since a module also holds all that it imports.
    return (
        isinstance(found, type)
        and f"{found.__module__}.".startswith(_LAYER_PACKAGES)
        and any(base.__name__ in ("Module", "PreTrainedConfig") for base in found.__mro__)
    )
