"""Calling other libraries' loaders: without their chatter, and with their failures as ours."""

import importlib.util
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from edgeuq.errors import (
    EdgeuqError,
    first_line,
    holding_warnings,
    needs_extra,
    warn,
)

_MODEL_LIBRARIES = ("timm", "torchvision")


@contextmanager
def explained(failure: str, remedy: str) -> Iterator[None]:
    """Report any error as `failure`. Loaders raise all kinds of errors on a bad file."""
    try:
        yield
    except EdgeuqError:
        raise
    except Exception as error:
        reason = first_line(error)
        if isinstance(error, ImportError):
            reason, remedy = reason.partition(". ")[0], "Install the missing package."
        raise EdgeuqError(f"{failure}: {reason}. {remedy}") from error


@contextmanager
def needs_package(package: str, purpose: str) -> Iterator[None]:
    """For a library that only one kind of source needs, and that no extra therefore installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing_package(package, purpose) from error


def missing_package(package: str, purpose: str) -> EdgeuqError:
    return EdgeuqError(
        f"{purpose} needs the package '{package}', which is not installed. "
        f"Run: pip install {package}"
    )


def require_library_of(name: str, purpose: str) -> None:
    """Where `name` is a class or function of a library of models, that library must be here."""
    package = re.split(r"[.:]", name)[0]
    if package in _MODEL_LIBRARIES and package != name and not importlib.util.find_spec(package):
        raise missing_package(package, purpose)


@contextmanager
def quiet() -> Iterator[None]:
    """Hides other libraries' logs and warnings. edgeuq's own warnings follow a clean end."""
    disabled_before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        # PyTorch's exporter swaps the filters itself, so an export is no guest beside threads.
        with warnings.catch_warnings(action="ignore"), holding_warnings() as held:  # noqa: TID251
            yield
    finally:
        logging.disable(disabled_before)
    for text in dict.fromkeys(held):
        warn(text)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Also hides Transformers' progress bars. Those of downloads are the hub client's, and stay."""
    with quiet():
        with needs_extra("export", "Loading a Transformers model"):
            from transformers.utils.logging import set_tqdm_hook

        hook_before = set_tqdm_hook(
            lambda tqdm, args, kwargs: tqdm(*args, **kwargs | {"disable": True})
        )
        try:
            yield
        finally:
            set_tqdm_hook(hook_before)
