"""Which of a table's columns hold the input, the label and the values to keep."""

import re
import unicodedata
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from edgeuq.errors import EdgeuqError, EdgeuqWarning
from edgeuq.tables.rows import ReadOptions, RowSpec
from edgeuq.tables.shapes import row_width
from edgeuq.tables.table import Table, show, show_all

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
IMAGE_NAMES = {"image", "imagepath", "imagefile", "img", "path", "file", "filename", "filepath"}
LABEL_NAMES = {"label", "labels", "goldlabel", "target", "class"}
# As often a feature or a remark as a label: these count only where none of the above is there.
WEAK_LABEL_NAMES = {"y", "sentiment", "category", "intent"}
# What pandas calls a row index that it has saved.
_INDEX_NAMES = {"", "Unnamed: 0", "__index_level_0__"}


@dataclass(frozen=True)
class Columns:
    """Positions in a table."""

    names: Sequence[str]
    inputs: list[int]
    label: int | None
    kept: dict[str, int]


def fold(name: str) -> str:
    """A name without its case, spacing and joining marks: `Text_Pair ` is `textpair`."""
    return re.sub(r"[\s_\-#]+", "", unicodedata.normalize("NFKC", name).casefold())


def input_names(spec: RowSpec, options: ReadOptions) -> set[str]:
    """The folded names that mark a column of texts or of image paths."""
    if options.text_column:
        return {fold(options.text_column)}
    return IMAGE_NAMES if spec.kind == "image" else {*TEXT_NAMES, *PAIR_NAMES}


def choose_columns(table: Table, spec: RowSpec, options: ReadOptions, labelled: bool) -> Columns:
    names = table.names or [str(number) for number in range(1, table.width + 1)]
    kept = [_named(names, name, "--keep") for name in options.keep]
    label = _named(names, options.label_column, "--label-column") if options.label_column else None
    labels = _usual(names, LABEL_NAMES) if label is None else [label]
    weak_labels = [] if labels else _usual(names, WEAK_LABEL_NAMES)
    aside = {*kept, *labels}
    free = [at for at, name in enumerate(names) if at not in aside and name not in _INDEX_NAMES]

    if spec.kind != "numbers":
        # An unknown name in a text file's first line may be a row, which must not be lost.
        surely_named = table.names is None or table.separator is None
        inputs = _text_columns(names, free if surely_named else [], spec, options)
    elif options.text_column or options.pair_column:
        raise EdgeuqError("This model takes numbers. Leave out --text-column and --pair-column.")
    elif spec.features and table.names and not _may_hold_lists(table, free, spec):
        inputs = _feature_columns(names, spec.features)
    elif len(free) == row_width(spec):
        inputs = free
    else:
        inputs = [at for at in free if at not in weak_labels]
    is_row = len(inputs) == row_width(spec) and len(inputs) > 1
    if spec.kind == "numbers" and table.names and not spec.features and is_row:
        warnings.warn(
            f"The columns {show_all([names[at] for at in inputs])} are read in that order, since "
            'the bundle has no feature names. To match by name, export with "features" in '
            "--preprocess.",
            EdgeuqWarning,
            stacklevel=2,
        )

    if labelled and label is None:
        candidates = [at for at in labels or weak_labels if at not in inputs]
        label = _only(names, candidates, "label", "--label-column") if candidates else None
    return Columns(
        names, inputs, label if labelled else None, dict(zip(options.keep, kept, strict=True))
    )


def _text_columns(
    names: Sequence[str], free: list[int], spec: RowSpec, options: ReadOptions
) -> list[int]:
    pair = _named(names, options.pair_column, "--pair-column") if options.pair_column else None
    if options.text_column:
        text = _named(names, options.text_column, "--text-column")
    else:
        usual = [at for at in _usual(names, input_names(spec, options)) if at != pair]
        free = [at for at in free if at != pair]
        if not usual and len(free) != 1:
            raise EdgeuqError(
                f"Cannot tell which column holds the {spec.kind}: the columns are "
                f"{show_all(names)}. Name it with --text-column; if the first line is data, "
                "add --no-header and give the column's number."
            )
        text = _only(names, usual or free, spec.kind, "--text-column")
    # Naming the text alone is how a model without pairs reads a file that has them.
    if pair is None and spec.kind == "text" and (spec.pairs or not options.text_column):
        partners = _usual(names, {"textpair", PAIR_NAMES.get(fold(names[text]), "textpair")})
        partners = [at for at in partners if at != text]
        pair = _only(names, partners, "second text", "--pair-column") if partners else None
    if pair is not None and not spec.pairs:
        raise EdgeuqError(
            f"Column {show(names[pair])} holds a second text, but this model takes no pairs. "
            f"To score one column alone, give only --text-column {show(names[text])}."
        )
    return [text] if pair is None else [text, pair]


def _may_hold_lists(table: Table, free: list[int], spec: RowSpec) -> bool:
    """Whether the features may all be in one column, as JSON and Parquet allow."""
    is_named = _usual(table.names or (), set(map(fold, spec.features)))
    return table.separator is None and len(free) == 1 < len(spec.features) and not is_named


def _feature_columns(names: Sequence[str], features: Sequence[str]) -> list[int]:
    exact: dict[str, list[int]] = {}
    folded: dict[str, list[int]] = {}
    wanted = set(features)
    for at, name in enumerate(names):
        if name in wanted:  # not folded as well: `x` must not also stand in for `X`
            exact.setdefault(name, []).append(at)
        else:
            folded.setdefault(fold(name), []).append(at)
    found = {name: exact.get(name) or folded.get(fold(name), []) for name in features}
    if missing := [name for name, places in found.items() if not places]:
        raise EdgeuqError(
            f"The data has no column for the model's features {show_all(missing)}. "
            f"Its columns are {show_all(names)}; add or rename some."
        )
    if repeated := [name for name, places in found.items() if len(places) > 1]:
        raise EdgeuqError(f"Several columns are named {show(repeated[0])}. Rename all but one.")
    return [found[name][0] for name in features]


def _usual(names: Sequence[str], usual: Collection[str]) -> list[int]:
    return [at for at, name in enumerate(names) if fold(name) in usual]


def _named(names: Sequence[str], wanted: str, flag: str) -> int:
    found = [at for at, name in enumerate(names) if name == wanted] or _usual(names, {fold(wanted)})
    if not found:
        raise EdgeuqError(
            f"{flag} names the column {show(wanted)}, but the columns are {show_all(names)}."
        )
    if len(found) > 1:
        raise EdgeuqError(f"Several columns are named {show(wanted)}. Rename all but one.")
    return found[0]


def _only(names: Sequence[str], candidates: list[int], role: str, flag: str) -> int:
    if len(candidates) > 1:
        raise EdgeuqError(
            f"Several columns could hold the {role}: {show_all([names[at] for at in candidates])}. "
            f"Choose one with {flag}."
        )
    return candidates[0]
