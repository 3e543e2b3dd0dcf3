"""Finds the places that ask which task, modality or output kind they have, outside its folder.

python -m tests.branches [PACKAGE]
"""

import ast
import re
import sys
from pathlib import Path

NAMES = {
    *("text", "numbers", "image", "audio", "classification", "regression", "multi-label"),
    *("logits", "dirichlet", "value", "gaussian", "quantiles"),
}
CLASSES = re.compile(r"\b(\w+Settings|TextPreprocessor|Classes|Regression|Distribution|Logits)\b")
# A model's labels, or a flag made from such a question, used as a condition.
STAND_IN = re.compile(r"(.*\.)?(manifest\.labels|scores\.labels|is_text|has_tokens|classifies)")


def branches(package):
    for path in sorted(package.rglob("*.py")):
        place = path.relative_to(package)
        if place.parts[0] in ("tasks", "modalities") and len(place.parts) > 2:
            continue
        lines = {node.lineno for node in ast.walk(ast.parse(path.read_text())) if _asks(node)}
        yield from (f"{place}:{line}" for line in sorted(lines))


def _asks(node):
    if isinstance(node, ast.Compare):
        named = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
        return bool(named & NAMES) and bool(re.search(r"kind|task|noun", ast.unparse(node)))
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
        return bool(CLASSES.search(ast.unparse(node.args[1])))
    return any(STAND_IN.fullmatch(ast.unparse(each)) for each in _conditions(node))


def _conditions(node):
    match node:
        case ast.If(test) | ast.IfExp(test) | ast.UnaryOp(ast.Not(), test):
            return [test]
        case ast.BoolOp(values=tests) | ast.Call(ast.Name("bool"), tests):
            return tests
    return []


if __name__ == "__main__":
    found = list(branches(Path(*sys.argv[1:] or ["edgeuq"])))
    files = {place.partition(":")[0] for place in found}
    print(*found, f"{len(found)} branches in {len(files)} files", sep="\n")
