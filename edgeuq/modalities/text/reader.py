"""Finding the texts, or pairs of texts, in a table or among Python values."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeuq import limits
from edgeuq.errors import BadRowError, RowError
from edgeuq.limits import MAX_ROW_CHARACTERS
from edgeuq.modalities.one_column import OneColumnReader
from edgeuq.modalities.values import each_checked, holds_rows, listed, one_column_rows
from edgeuq.spelling import is_offered, option
from edgeuq.tables import ReadOptions
from edgeuq.tables.columns import (
    Columns,
    fold,
    named_column,
    only_column,
    sort_columns,
    usual_columns,
)
from edgeuq.tables.numbers import Problems
from edgeuq.tables.reader import Converter
from edgeuq.tables.table import Block, Cells, Table, show

# Spelled as `fold` leaves them.
TEXT_NAMES = {
    *("text", "texts", "sentence", "review", "reviewtext", "content", "body", "comment"),
    *("commenttext", "message", "tweet", "document", "utterance", "query", "question", "input"),
}
PAIR_NAMES = {
    "text": "textpair",
    "text1": "text2",
    "texta": "textb",
    "sentence1": "sentence2",
    "sentencea": "sentenceb",
    "question1": "question2",
    "premise": "hypothesis",
}
# What a query or a question is paired with, in data for ranking and for answering.
_ASKS = {"query", "question"}
_REPLIES = {
    *("passage", "passagetext", "paragraph", "context", "doc", "snippet", "candidate"),
    *("answer", "response", "reply"),
}

_DEFAULTS = ReadOptions()
_TAKEN = "a string, a list of strings, or a data frame or dicts with a `text` column"


class TextReader(OneColumnReader):
    noun = "text"
    usual_names = frozenset({*TEXT_NAMES, *PAIR_NAMES})
    other_names = frozenset(PAIR_NAMES.values())

    def __init__(self, pairs: bool = False) -> None:
        self.pairs = pairs  # whether the tokenizer can take a second text

    def open_own(self, source: Path, form: str) -> None:
        return None

    def columns(self, table: Table, options: ReadOptions, labelled: bool) -> Columns:
        columns = sort_columns(table, options)
        names, pair = columns.names, None
        if options.pair_column:
            pair = named_column(names, options.pair_column, "--pair-column")
        text = self.choose_column(table, columns, options, pair)
        # Naming the text alone is how a model without pairs reads a file that has them.
        if pair is None and (self.pairs or not options.text_column):
            usual = {"textpair", PAIR_NAMES.get(fold(names[text]), "textpair")}
            partners = [at for at in usual_columns(names, usual) if at != text]
            if (
                not partners
                and self.pairs
                and not options.text_column
                and fold(names[text]) in _ASKS
            ):
                partners = [at for at in usual_columns(names, _REPLIES) if at not in columns.labels]
            if partners:
                pair = only_column(names, partners, "second text", "--pair-column")
        if pair is not None and not self.pairs:
            remedy = "Pass the first text's column alone"
            if is_offered("--text-column"):
                flag = option("--text-column", show(names[text]))
                remedy = f"To score one column alone, give only {flag}"
            raise RowError(
                f"Column {show(names[pair])} holds a second text, but this model takes no pairs. "
                f"{remedy}."
            )
        return columns.with_inputs([text] if pair is None else [text, pair], options, labelled)

    def converter(self, first: Block, table: Table, columns: Columns, folder: Path) -> Converter:
        return lambda block: _texts([block.columns[at] for at in columns.inputs])


def _texts(columns: Sequence[Cells]) -> tuple[list[Any], Problems]:
    problems: Problems = {}
    for column, cells in enumerate(columns):
        for at, cell in enumerate(cells):
            if problem := _text_problem(cell):
                problems.setdefault(at, (column, problem))
    return list(columns[0] if len(columns) == 1 else zip(*columns, strict=True)), problems


def _text_problem(cell: Any) -> str | None:
    if not isinstance(cell, str) and cell is not None:
        return f"{show(cell)} is not text. Store it as a string"
    if not cell or cell.isspace():
        return "the text is missing. Fill it in"
    if len(cell) > limits.MAX_ROW_CHARACTERS:
        return f"the text is over the limit of {limits.MAX_ROW_CHARACTERS:,} characters. Shorten it"
    try:
        cell.encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair; tokenizers refuse it
        return "the text holds half of a Unicode surrogate pair. Remove it"
    return None


def text_rows(texts: Any, pairs: bool, options: ReadOptions = _DEFAULTS) -> list[Any]:
    check = partial(_checked, pairs)
    texts = texts[()] if isinstance(texts, np.ndarray) and not texts.ndim else texts
    texts = [texts] if isinstance(texts, str) else texts
    if isinstance(texts, list) and texts and isinstance(texts[0], str):
        return each_checked(texts, check)
    texts = listed(texts, _TAKEN)
    if not holds_rows(texts):
        raise RowError(f"This model takes text, not {type(texts).__name__}. Pass {_TAKEN}.")
    return one_column_rows(texts, TextReader(pairs), options, check)


def _checked(pairs: bool, position: int, row: Any) -> str | tuple[str, ...]:
    is_several = isinstance(row, tuple | list) or (isinstance(row, np.ndarray) and row.ndim == 1)
    texts = tuple(row) if is_several and len(row) in (1, 2) else (row,)
    for text in texts:
        if not isinstance(text, str):
            raise BadRowError(position, _not_text(text))
        if len(text) > MAX_ROW_CHARACTERS:
            reason = f"the text is over {MAX_ROW_CHARACTERS:,} characters long. Shorten it."
            raise BadRowError(position, reason)
        try:
            text.encode()
        except UnicodeEncodeError:
            reason = "the text is not valid Unicode. Check the encoding that it was read with."
            raise BadRowError(position, reason) from None
    if len(texts) == 2 and not pairs:
        raise BadRowError(position, "this model takes one text a row, not a pair.")
    return texts if len(texts) == 2 else texts[0]


def _not_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and value != value):
        return f"this model takes text, and it is missing ({value}). Pass a string."
    remedy = "Decode it to a string" if isinstance(value, bytes) else "Pass a string"
    return f"this model takes text, not {type(value).__name__}. {remedy}."
