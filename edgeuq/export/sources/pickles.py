"""Reading what torch.save wrote, without running code from it unless the user allows that."""

import importlib
import pickle
import pkgutil
import re
import sys
from collections import OrderedDict
from contextlib import ExitStack
from functools import partial
from pickle import UnpicklingError
from types import ModuleType, SimpleNamespace
from typing import IO, Any

import numpy as np
import torch
from torch import _weights_only_unpickler as restricted

from edgeuq.errors import EdgeuqError, first_line
from edgeuq.export.sources.libraries import explained, require_library_of
from edgeuq.export.sources.weights import listed
from edgeuq.spelling import option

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


def read_pickle(file: IO[bytes], name: str, code: ModuleType | None, *, trust: bool) -> Any:
    with explained(f"Cannot read {name}", "It may be truncated: copy or save it again."):
        if trust:
            return _load_trusted(file, name, code)
        try:
            return _load_restricted(file, name, code)
        except pickle.UnpicklingError as error:
            # torch wraps the reason in a page of advice.
            reason = first_line(error.__context__ or error)
            raise EdgeuqError(
                f"{name} cannot be read safely: {reason}. {trust_remedy()}"
            ) from error


def named_objects(file: IO[bytes]) -> set[str]:
    """The classes and functions that a pickle names, beyond those that tensors need."""
    is_archive = file.read(2) == b"PK"
    file.seek(0)
    if is_archive:
        names = set(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    else:
        # The older format: three pickles of header, then the contents.
        names = {name for _ in range(4) for name in restricted.get_globals_in_pkl(file)}
        names -= restricted._get_allowed_globals().keys()
    file.seek(0)
    return names


def _load_restricted(file: IO[bytes], name: str, code: ModuleType | None) -> Any:
    with ExitStack() as scope:
        objects = {named: allowed_object(named, code, scope) for named in named_objects(file)}
        if refused := [named for named, found in objects.items() if found is None]:
            raise _refusal(name, refused, code)
        allowed: list[Any] = [*UNNAMED, *((found, named) for named, found in objects.items())]
        scope.enter_context(torch.serialization.safe_globals(allowed))
        return torch.load(file, map_location="cpu", weights_only=True)


def _refusal(name: str, refused: list[str], code: ModuleType | None) -> EdgeuqError:
    for named in refused:
        require_library_of(named, name)
    if all(named.startswith(("torch.nn.", "transformers.models.")) for named in refused):
        return EdgeuqError(
            f"{name} needs {listed(refused)}, which is not a layer of the installed libraries. "
            f"Save its state_dict where it was trained, and export that. {trust_remedy()}"
        )
    if not all(re.fullmatch(r"[\w.]+\.[A-Z]\w*", named) for named in refused):
        return EdgeuqError(f"Opening {name} would run {listed(refused)}. {trust_remedy()}")
    where = f", which {code.__file__} does not define" if code else ""
    return EdgeuqError(
        f"Opening {name} would run the class {listed(refused)}{where}. {_code_remedy()} For "
        f"another library's class, if you trust the file, add {option('--trust-pickle')}."
    )


def _load_trusted(file: IO[bytes], name: str, code: ModuleType | None) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, attribute: str) -> Any:
            if module == "__main__" and hasattr(code, attribute):
                return getattr(code, attribute)
            try:
                return super().find_class(module, attribute)
            except (ImportError, AttributeError) as error:
                require_library_of(module, name)
                if code and (found := users_class(f"{module}.{attribute}", code)):
                    return found
                raise EdgeuqError(
                    f"{name} needs {module}.{attribute}, which is not installed. {_code_remedy()}"
                ) from error

    unpickling = SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
    return torch.load(file, map_location="cpu", weights_only=False, pickle_module=unpickling)


def trust_remedy() -> str:
    return f"If you trust the file, add {option('--trust-pickle')}."


def _code_remedy() -> str:
    return f"Add {option('--code', 'FILE.py')}, the file that defines or imports it."
