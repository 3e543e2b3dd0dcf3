"""What a graph does with each column of a table: which hold categories, and which take gaps.

Both are found by running it, so no converter's arrangement of nodes needs to be known.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.cut import extract
from edgeuq.graph.edit import Builder, downstream, name_of, operand, operands
from edgeuq.graph.shapes import exposing

GAP_TEXT = "nan"  # as scikit-learn's converter spells a missing category
_UNSEEN_TEXT = "(a category that was never seen)"
_CLASSICAL = "ai.onnx.ml"
_FIRST_MARK = 1_000_003  # exact in float32, as are the marks of all later columns
_ENCODERS = ("OneHotEncoder", "LabelEncoder", "CategoryMapper")
_KEYS = ("cats_strings", "keys_strings", "cats_int64s", "keys_int64s", "keys_floats")
_TREES = ("TreeEnsembleClassifier", "TreeEnsembleRegressor", "TreeEnsemble")
_FILLING = ("Imputer", "IsNaN")
_SELECTING = ("Where", "Gather", "ArrayFeatureExtractor", "Slice", "Split", "Shape", "IsInf")


@dataclass(frozen=True)
class Encoded:
    """A column that the graph looks up in a list."""

    known: tuple[Any, ...]  # texts, or numbers
    gap: str | None = None  # the text for which it has an imputer, or a category of its own

    @property
    def is_text(self) -> bool:
        return isinstance(self.known[0], str)

    @property
    def texts(self) -> list[str]:
        """By code, then for a gap and for an unknown category."""
        return [*self.known, GAP_TEXT if self.gap is None else self.gap, _UNSEEN_TEXT]


def columns_of(inputs: Sequence[ir.Value]) -> dict[ir.Value, range]:
    """Each input's positions in a row. Empty unless all have a fixed width."""
    columns, start = {}, 0
    for value in inputs:
        sizes = None if value.shape is None else value.shape.dims[1:]
        if sizes is None or len(sizes) > 1 or not all(isinstance(size, int) for size in sizes):
            return {}
        columns[value] = range(start, start := start + math.prod(cast(tuple[int, ...], sizes)))
    return columns


def find_encoded(model: ir.Model, scratch: Path) -> dict[int, Encoded]:
    """Each column gets a mark of its own, which shows at the encoders that read it.

    They are also made to give an answer for any value, so that one row cannot fail its batch.
    """
    of_rows = downstream(model.graph, model.graph.inputs)
    encoders = [n for n in model.graph if n.op_type in _ENCODERS and n.inputs[0] in of_rows]
    columns = columns_of(model.graph.inputs)
    if not (encoders and columns):
        return {}
    for node in (node for node in encoders if node.op_type == "OneHotEncoder"):
        node.attributes["zeros"] = ir.AttrInt64("zeros", 1)
    feed = {}
    for value, own in columns.items():
        marks = _FIRST_MARK + np.array([own] if len(value.shape or ()) > 1 else own)
        is_text = value.dtype == ir.DataType.STRING
        assert value.dtype is not None
        feed[name_of(value)] = (
            marks.astype(str).astype(object) if is_text else marks.astype(value.dtype.numpy())
        )
    seen = dict(feed)
    if computed := list({name_of(operand(node, 0)) for node in encoders} - feed.keys()):
        front = extract(model, (), computed)
        with exposing(front, computed, scratch) as run:
            seen |= run({name_of(value): feed[name_of(value)] for value in front.graph.inputs})
    by_mark = {str(_FIRST_MARK + at): at for own in columns.values() for at in own}
    readers: dict[int, list[ir.Node]] = {}
    for node in encoders:
        for cell in seen[name_of(operand(node, 0))].ravel().tolist():
            if (at := by_mark.get(str(cell).removesuffix(".0"))) is not None:
                readers.setdefault(at, []).append(node)
    found = {at: _encoded(readers[at]) for at in sorted(readers)}
    return {at: each for at, each in found.items() if each.known}


def _encoded(readers: Sequence[ir.Node]) -> Encoded:
    lists, gap = [], None
    for node in readers:
        keys = next((list(node.attributes[k].value) for k in _KEYS if k in node.attributes), [])
        keys = [key.decode() if isinstance(key, bytes) else key for key in keys]
        if len(keys) == 1 and _leads_to_a_choice(node):  # an imputer of texts
            gap = keys[0]
            continue
        lists.append(keys)
        for text in {GAP_TEXT, ""}.intersection(keys):
            # An OrdinalEncoder hands a gap on as NaN, where its graph has the key's position.
            values = node.attributes.get_ints("values_int64s", ())
            if gap is None and not (
                text and values and values[keys.index(text)] == keys.index(text)
            ):
                gap = text
    known = (key for key in (lists[0] if lists else ()) if all(key in each for each in lists))
    return Encoded(tuple(k for k in known if k == k and k not in (GAP_TEXT, gap)), gap)


def _leads_to_a_choice(node: ir.Node) -> bool:
    return any(
        user.op_type == "Where" or (user.op_type == "Cast" and _leads_to_a_choice(user))
        for user in node.outputs[0].consumers()
    )


def take_codes(graph: ir.Graph, encoded: Mapping[int, Encoded]) -> None:
    """Each input of texts becomes one of float32 codes, which the graph spells out itself."""
    build = Builder(graph)
    build.before = graph[0]
    for value, own in columns_of(graph.inputs).items():
        if value.dtype != ir.DataType.STRING:
            continue
        uses, lists = list(value.uses()), [encoded[at].texts for at in own]
        value.dtype = ir.DataType.FLOAT
        # The columns' lists follow each other, so a code of -1 finds the end of the one before.
        ends = np.cumsum(list(map(len, lists)), dtype=np.float32)
        places = build("Add", value, np.append(np.float32(0), ends[:-1])) if own[1:] else value
        filled = {"replaced_value_float": math.nan, "imputed_value_floats": (ends - 2).tolist()}
        words = [text for each in lists for text in each]
        texts = build(
            "LabelEncoder",
            build("Imputer", places, domain=_CLASSICAL, **filled),
            domain=_CLASSICAL,
            keys_floats=list(map(float, range(len(words)))),
            values_strings=words,
            default_string=_UNSEEN_TEXT,
        )
        graph.opset_imports[_CLASSICAL] = max(graph.opset_imports[_CLASSICAL], 2)
        for node, position in uses:
            node.replace_input_with(position, texts)


def as_texts(codes: Array, columns: Sequence[Encoded]) -> Array:
    """What `take_codes` computes, for the graph as it was saved."""
    texts = []
    for own, each in zip(codes.reshape(len(codes), -1).T, columns, strict=True):
        count = len(each.known)
        places = np.where(np.isnan(own), count, np.where((own >= 0) & (own < count), own, -1))
        texts.append(np.array(each.texts, object)[places.astype(int)])
    return np.column_stack(texts).reshape(codes.shape)


def find_gaps(
    model: ir.Model, row: Mapping[str, Array], scratch: Path, *, trees_take_gaps: bool
) -> list[int]:
    """The columns in which a NaN ends only at an imputer, or at trees with branches for it.

    A finite output proves nothing, since any comparison answers for a NaN. `row` is a whole one.
    """
    graph = model.graph

    def takes_gaps(node: ir.Node) -> bool:
        if node.op_type in _TREES:
            tracks = node.attributes.get_ints("nodes_missing_value_tracks_true", ())
            return trees_take_gaps or any(tracks)
        is_own_test = node.op_type == "Equal" and node.inputs[0] is node.inputs[1]
        return node.op_type in _FILLING or is_own_test

    if not any(map(takes_gaps, graph)):
        return []
    names = [name_of(value) for node in graph for value in node.outputs if value.name]
    others = [node for node in graph if not (takes_gaps(node) or _is_harmless(node))]
    found = []
    with exposing(model, names, scratch) as run:
        for at, feed in _with_each_gap(row):
            try:
                values = run(feed)
            except Exception:  # as where NaN became an index
                continue
            has_nan = {
                name
                for name, each in values.items()
                if isinstance(each, np.ndarray) and each.dtype.kind == "f" and np.isnan(each).any()
            }
            is_lost = any(
                has_nan.isdisjoint(map(name_of, _results(node)))
                for node in others
                if not has_nan.isdisjoint(value.name for value in operands(node))
            )
            if not is_lost and np.isfinite(values[name_of(graph.outputs[0])]).all():
                found.append(at)
    return found


def _is_harmless(node: ir.Node) -> bool:
    """It only picks values out, or asks for the sign of an infinity, as `nan_to_num` does."""

    def is_of_infinities(user: ir.Node) -> bool:
        tests = (value.producer() for value in operands(user))
        return user.op_type == "And" and any(each and each.op_type == "IsInf" for each in tests)

    users = node.outputs[0].consumers()
    return node.op_type in _SELECTING or (bool(users) and all(map(is_of_infinities, users)))


def _results(node: ir.Node) -> list[ir.Value]:
    """A comparison that only chooses loses no NaN that its choice hands on."""
    users = node.outputs[0].consumers()
    only_chooses = node.op_type == "Equal" and all(user.op_type == "Where" for user in users)
    return (
        [each.outputs[0] for each in users] if only_chooses else [v for v in node.outputs if v.name]
    )


def _with_each_gap(row: Mapping[str, Array]) -> Iterator[tuple[int, dict[str, Array]]]:
    start = 0
    for name, values in row.items():
        for at in range(values.size if values.dtype.kind == "f" else 0):
            changed = values.copy()
            changed.flat[at] = math.nan
            yield start + at, {**row, name: changed}
        start += values.size
