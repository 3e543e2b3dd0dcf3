"""All that a program may rely on, a fact a line. This prints those that api.txt lacks:

python -m tests.released.surface >> tests/released/api.txt
"""

import dataclasses
import functools
import importlib
import inspect
import re
import typing
from pathlib import Path

import click

from edgeuq.cli import main

PACKAGES = "bench building calibration export fit monitor pack scoring serve".split()
MODULES = ["edgeuq", *(f"edgeuq.{name}" for name in PACKAGES)]
MADE_BY_USERS = ("Monitor", "ReadOptions")
PAGES = Path(__file__).parents[2].glob("docs/*.md")
WORDS_OF_THE_MANUAL = {word for page in PAGES for word in re.findall(r"\w+", page.read_text())}


@functools.cache
def pinned():
    return Path(__file__).with_name("api.txt").read_text().splitlines()


def _is_shown(kind, field):
    """By this manual, or by an earlier one."""
    return field in WORDS_OF_THE_MANUAL or f"{kind}.{field}" in pinned()


def current():
    seen = set()
    for name in MODULES:
        module = importlib.import_module(name)
        for member in module.__all__:
            yield from _object(f"{name}.{member}", getattr(module, member), seen)
    yield from _command("edgeuq", main)


def _object(name, value, seen):
    yield name
    if inspect.isclass(value):
        yield from _class(value, seen)
    elif inspect.isfunction(value):
        yield from _arguments(name, value)
        yield from _classes_in(typing.get_type_hints(value).get("return"), seen)


def _class(kind, seen):
    """Also the classes that its fields hold, though their names are not public."""
    if kind in seen:
        return
    seen.add(kind)
    name = kind.__name__
    if name in MADE_BY_USERS:
        yield from _arguments(name, kind)
    if issubclass(kind, BaseException):
        yield f"{name} is a {kind.__base__.__name__}"
    if dataclasses.is_dataclass(kind):
        for field, hint in typing.get_type_hints(kind).items():
            if not field.startswith("_"):
                yield from [f"{name}.{field}"] if _is_shown(name, field) else []
                yield from _classes_in(hint, seen)
    else:
        yield from (f"{name}.{field}" for field in inspect.get_annotations(kind))
    for member, value in vars(kind).items():
        if not member.startswith("_") and member not in getattr(kind, "__dataclass_fields__", ()):
            yield f"{name}.{member}"
            if inspect.isfunction(value):
                yield from _arguments(f"{name}.{member}", value)


def _classes_in(hint, seen):
    if dataclasses.is_dataclass(hint):
        yield from _class(hint, seen)
    for inner in typing.get_args(hint):
        yield from _classes_in(inner, seen)


def _arguments(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for at, each in enumerate(parameters, 1):
        place = "keyword" if each.kind is each.KEYWORD_ONLY else f"argument {at}"
        place = "keywords" if each.kind is each.VAR_KEYWORD else place
        default = "..." if inspect.isfunction(each.default) else repr(each.default)
        yield f"{name} {place} {each.name}" + ("" if each.default is each.empty else f"={default}")


def _command(name, command):
    yield f"$ {name}"
    for each in command.params:
        facts = each.to_info_dict()
        is_option = isinstance(each, click.Option)
        flags = [*each.opts, *each.secondary_opts] if is_option else [each.human_readable_name]
        words = ["|".join(flags), "switch" if facts.get("is_flag") else each.type.name]
        words += ["required"] * each.required + ["repeats"] * (each.multiple or each.nargs < 0)
        words += [f"default={facts['default']!r}"] * (facts["default"] not in (None, ()))
        yield f"$ {name} {' '.join(words)}"
        for choice in getattr(each.type, "choices", ()):
            yield f"$ {name} {flags[-1]} {choice}"
    for word, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", inner)


if __name__ == "__main__":
    known = set(pinned())
    print(*(line for line in current() if line not in known), sep="\n")
