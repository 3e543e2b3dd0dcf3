"""Write reference.md from the docstrings of the public names: python docs/write_reference.py"""

import ast
import dataclasses
import importlib
import inspect
import textwrap
import typing
from itertools import pairwise
from pathlib import Path

DOCS = Path(__file__).resolve().parent
PACKAGES = "export fit calibration scoring bench monitor serve pack".split()
MODULES = ["edgeuq", *(f"edgeuq.{name}" for name in PACKAGES)]
MADE_BY_USERS = ("Monitor",)  # whose constructors are shown; others are made by a function
WIDTH = 100

INTRODUCTION = """\
# Python reference

This page lists every public name, and [Python](python.md) shows them in use. It is written from the
docstrings by `python docs/write_reference.py`, so edit those and not this.
`edgeuq.__version__` is the release.

A keyword means what the [flag](commands.md) of the same name does, so `max_error=` is `--max-error`.
These types recur:

| Type | It is |
| --- | --- |
| `BundlePath` | A bundle's folder. `None` means `$EDGEUQ_BUNDLE`, else the only bundle in the current folder. As an `output`, `None` changes the bundle in place. |
| `FilePath`, `PathArgument` | A string or a `Path`. |
| `GivenRows` | A [data file](data.md), a folder, `(inputs, labels)`, or inputs alone where labels are optional. |
| `MissLimits` | A dict from a label to the share of its rows that may be missed. |
| `ShowStep` | A function that is called with a step's name and the share of it that is done, or `None`. |
| `Array` | A NumPy array. |"""  # noqa: E501


def reference():
    modules = [importlib.import_module(name) for name in MODULES]
    parts = [INTRODUCTION, "| Module | Names |\n| --- | --- |\n" + "\n".join(map(index, modules))]
    for module in modules:
        parts += [f"## {module.__name__}", inspect.getdoc(module)]
        for title, member in members(module).items():
            parts += [f"### `{title}`", *describe(member)]
    return "\n\n".join(filter(None, parts)) + "\n"


def index(module):
    links = (f"[`{title.rpartition('.')[2]}`]({anchor(title)})" for title in members(module))
    return f"| `{module.__name__}` | {', '.join(links)} |"


def anchor(title):
    return "#" + title.replace(".", "").lower()


def members(module):
    """Functions, then classes, then errors. A class that a function returns counts as public."""
    found = {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    found = {title: member for title, member in found.items() if callable(member)}
    for function in [each for each in found.values() if inspect.isfunction(each)]:
        for kind in typing.get_args(typing.get_type_hints(function)["return"]):
            if dataclasses.is_dataclass(kind) and kind not in found.values():
                found[kind.__name__] = kind

    def rank(title):
        is_class = inspect.isclass(found[title])
        return is_class, is_class and issubclass(found[title], Exception)

    return {title: found[title] for title in sorted(found, key=rank)}


def describe(member):
    if inspect.isfunction(member):
        return [signature(member), docstring(member)]
    parts = [docstring(member)]
    if issubclass(member, Exception):
        return [f"{parts[0]} It is a subclass of `{member.__base__.__name__}`."]
    if member.__name__ in MADE_BY_USERS:
        parts.insert(0, signature(member.__init__, member.__name__))
    parts.append("\n".join(attributes(member)))
    for name, method in vars(member).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            parts += [f"#### `{member.__name__}.{name}`", *describe(method)]
    return parts


def parsed(member):
    source = textwrap.dedent(inspect.getsource(member))
    return ast.parse(source).body[0], source.splitlines()


def docstring(member):
    """Not `__doc__`, which a dataclass makes up where there is none."""
    if not (text := ast.get_docstring(parsed(member)[0])):
        raise ValueError(f"{member.__qualname__} is public, and needs a docstring.")
    return text


def signature(function, as_class=None):
    """Types are given as the source spells them, and defaults as their values."""
    node = parsed(function)[0]
    types = {each.arg: each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    pieces = []
    for name, each in inspect.signature(function).parameters.items():
        if name == "self":
            continue
        if each.kind is each.KEYWORD_ONLY and "*" not in pieces:
            pieces.append("*")
        piece = f"{'**' * (each.kind is each.VAR_KEYWORD)}{name}: {ast.unparse(types[name])}"
        if each.default is not each.empty:
            piece += f" = {'...' if callable(each.default) else repr(each.default)}"
        pieces.append(piece)
    start, end = (
        f"{as_class or node.name}(",
        ")" if as_class else f") -> {ast.unparse(node.returns)}",
    )
    text = start + ", ".join(pieces) + end
    if len(text) > WIDTH:
        text = "\n".join([start, *(f"    {piece}," for piece in pieces), end])
    return f"```python\n{text}\n```"


def attributes(kind):
    """A field is explained by the string below it, or else by the comment beside it."""
    node, lines = parsed(kind)
    for each, following in pairwise([*node.body, None]):
        if isinstance(each, ast.AnnAssign) and not each.target.id.startswith("_"):
            comment = lines[each.end_lineno - 1].partition("  # ")[2]
            meaning = following.value.value if isinstance(following, ast.Expr) else comment
            yield attribute(each.target.id, each.annotation, meaning)
        elif isinstance(each, ast.FunctionDef) and not each.name.startswith("_"):
            member = vars(kind)[each.name]
            if isinstance(member, property):
                yield attribute(each.name, each.returns, docstring(member.fget))


def attribute(name, annotation, meaning):
    line, meaning = f"- **`{name}`** (`{ast.unparse(annotation)}`)", " ".join(meaning.split())
    return f"{line}: {meaning[0].upper()}{meaning[1:].removesuffix('.')}." if meaning else line


if __name__ == "__main__":
    (DOCS / "reference.md").write_text(reference(), encoding="utf-8")
