"""Finding the texts, or pairs of texts, in a table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edgeuq import limits
from edgeuq.errors import RowError
from edgeuq.modalities.one_column import OneColumnReader
from edgeuq.spelling import option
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
from edgeuq.tables.remedies import is_offered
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
            if partners := [at for at in usual_columns(names, usual) if at != text]:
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
