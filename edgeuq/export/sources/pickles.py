"""Reading what torch.save wrote, without running code from it unless the user says so."""

import pickle
import re
from contextlib import ExitStack
from types import ModuleType, SimpleNamespace
from typing import IO, Any

import torch
from torch import _weights_only_unpickler as restricted

from edgeuq.errors import EdgeuqError, first_line
from edgeuq.export.sources.allow_list import UNNAMED, allowed_object, users_class
from edgeuq.export.sources.libraries import explained, require_library_of
from edgeuq.export.sources.weights import listed
from edgeuq.spelling import option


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
