"""The user's own classes: the file given as --code, and the class or factory named by --model."""

import ast
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from edgeuq.errors import EdgeuqError
from edgeuq.export.sources.libraries import explained, require_library_of
from edgeuq.spelling import option

_GUARD_REMEDY = 'Keep its training code under `if __name__ == "__main__":`.'


@contextmanager
def imported_code(path: Path | None) -> Iterator[ModuleType | None]:
    """Import a file, with its neighbours importable too until the model has been built."""
    if path is None:
        yield None
        return
    if not path.is_file():
        raise EdgeuqError(f"The file {path}, given as {option('--code')}, does not exist.")
    # Under a name of its own, so that a file called types.py or code.py shadows nothing.
    code = ModuleType(f"edgeuq_code_{path.stem}")
    code.__file__ = str(path)
    sys.modules[code.__name__] = code
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        with explained(f"Importing {path} failed", _GUARD_REMEDY):
            try:
                exec(compile(path.read_bytes(), path, "exec"), vars(code))
            except SystemExit as error:
                raise RuntimeError("it tried to exit") from error
        yield code
    finally:
        sys.path.remove(folder)


def model_classes(code: ModuleType) -> list[str]:
    return [
        name
        for name, found in vars(code).items()
        if isinstance(found, type)
        and issubclass(found, torch.nn.Module)
        and found.__module__ == code.__name__
    ]


def find_factory(model: str, code: ModuleType | None) -> Callable[..., Any] | None:
    """What `Net`, `Net(8, 3)` or `package.module:factory` names; None if it is none of them."""
    name = model.partition("(")[0].strip()
    found = getattr(code, name, None)
    if found is None and not Path(model).exists() and ("." in name or ":" in name):
        require_library_of(name, option("--model", model))
        with suppress(ImportError, AttributeError, ValueError):
            found = pkgutil.resolve_name(name)
    if isinstance(found, torch.nn.Module):
        return lambda: found
    return found if callable(found) else None


def build_module(
    factory: Callable[..., Any], model: str, saved_settings: Mapping[str, Any], **more: Any
) -> torch.nn.Module:
    """Call `factory` with the arguments written in `model`, then those saved with the weights."""
    name, bracket, rest = model.partition("(")
    remedy = (
        f"Give plain values as its arguments, as in {option('--model')} '{name}(8, classes=3)', "
        "or name a function that builds it."
    )
    with explained(f"Cannot build {model}", remedy):
        args, kwargs = _literal_arguments(bracket + rest)
        signature = inspect.signature(factory)
        given = signature.bind_partial(*args, **kwargs).arguments
        unset = signature.parameters.keys() - given.keys()
        saved = {key: value for key, value in saved_settings.items() if key in unset}
        module = factory(*args, **kwargs, **saved | more)
    if not isinstance(module, torch.nn.Module):
        raise EdgeuqError(
            f"{option('--model', model)} gave a {type(module).__name__}, not a torch.nn.Module."
        )
    return module


def _literal_arguments(brackets: str) -> tuple[list[Any], dict[str, Any]]:
    call = ast.parse(f"factory{brackets or '()'}", mode="eval").body
    if not isinstance(call, ast.Call):
        raise ValueError("it is not a call")
    keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    return [ast.literal_eval(argument) for argument in call.args], keywords
