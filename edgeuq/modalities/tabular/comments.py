"""The names of columns in a comment above the numbers, where `numpy.savetxt` puts them."""

import re
from collections.abc import Sequence
from dataclasses import replace

from edgeuq.errors import RowError
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions
from edgeuq.tables.columns import LABEL_NAMES, WEAK_LABEL_NAMES, fold
from edgeuq.tables.formats.header import SEPARATORS, Layout, is_data, split_line, trimmed
from edgeuq.tables.table import show


def named_by_comments(
    layout: Layout, comments: list[str], features: Sequence[str], options: ReadOptions
) -> Layout:
    """With the names that a comment gives, if any does. The nearest to the data comes first."""
    wanted = set(map(fold, features))
    asked = {fold(name) for name in (*options.keep, options.label_column) if name}
    for comment in reversed(comments):
        for separator, names in _splits(comment, layout.width):
            folded = set(map(fold, names))
            if features:
                is_header = 2 * len(folded & wanted) > len(wanted)
            else:
                is_marked = bool(folded & {*LABEL_NAMES, *WEAK_LABEL_NAMES, *asked})
                is_header = not is_data(names) and (
                    is_marked or separator == layout.separator != " "
                )
            if is_header:
                return replace(layout, names=names)
    for comment in comments:
        _refuse_another_order(comment, features)
    return layout


def _splits(comment: str, width: int) -> list[tuple[str, list[str]]]:
    text = comment.lstrip("# ")
    return [
        (separator, names)
        for part in (text.partition(":")[2].strip(), text)  # `columns: a b`
        for separator in SEPARATORS + " "
        if part and len(names := trimmed(split_line(part, separator))) == width
    ]


def _refuse_another_order(comment: str, features: Sequence[str]) -> None:
    """A comment such as `c [m] a [s]` is no list of names, but shows that position misleads."""
    found = (re.search(rf"(?<!\w){re.escape(name)}(?!\w)", comment, re.I) for name in features)
    places = [match.start() for match in found if match]
    if 2 * len(places) > len(features) and places != sorted(places):
        raise RowError(
            f"The comment {show(comment)} names the model's features in another order, but not "
            "one for each column. Write the names alone, with commas between them; or add "
            f"{option('--no-header')} to read the columns in the model's order."
        )
