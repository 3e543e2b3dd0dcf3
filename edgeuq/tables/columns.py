"""Which of a table's columns hold the input, the label and the values to keep."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from edgeuq.errors import RowError
from edgeuq.spelling import is_offered, option
from edgeuq.tables.rows import ReadOptions
from edgeuq.tables.table import Table, show, show_all

LABEL_NAMES = {"label", "labels", "goldlabel", "target", "class"}
# As often a feature or a remark as a label: these count only where none of the above is there.
WEAK_LABEL_NAMES = {"y", "sentiment", "category", "intent"}
# What pandas calls a row index that it has saved.
INDEX_NAME = re.compile(r"|Unnamed: 0(\.\d+)*|__index_level_\d+__")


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


@dataclass(frozen=True)
class SortedColumns:
    """A table's columns, once those that cannot be inputs are set aside."""

    names: Sequence[str]
    free: list[int]
    labels: list[int]  # the one that was named, else all that have a usual name
    weak_labels: list[int]
    kept: dict[str, int]

    def with_inputs(self, inputs: list[int], options: ReadOptions, labelled: bool) -> Columns:
        labels = self.labels or self.weak_labels
        labels = labels if options.label_column else [at for at in labels if at not in inputs]
        label = None
        if labelled and labels:
            label = only_column(self.names, labels, "label", "--label-column")
        return Columns(self.names, inputs, label, self.kept)


def sort_columns(table: Table, options: ReadOptions) -> SortedColumns:
    names = table.names or [str(number) for number in range(1, table.width + 1)]
    kept = {name: named_column(names, name, "--keep") for name in options.keep}
    if (group := options.group_column) and usual_columns(names, {fold(group)}):
        kept[group] = named_column(names, group, "--group-column")
    labels = [at for at in usual_columns(names, LABEL_NAMES) if at != kept.get(group or "")]
    if options.label_column:
        labels = [named_column(names, options.label_column, "--label-column")]
    aside = {*kept.values(), *labels, *table.set_aside}
    free = [
        at for at, name in enumerate(names) if at not in aside and not INDEX_NAME.fullmatch(name)
    ]
    weak_labels = [] if labels else usual_columns(names, WEAK_LABEL_NAMES)
    weak_labels = [at for at in weak_labels if at != kept.get(group or "")]
    return SortedColumns(names, free, labels, weak_labels, kept)


def usual_columns(names: Sequence[str], usual: Collection[str]) -> list[int]:
    return [at for at, name in enumerate(names) if fold(name) in usual]


def named_column(names: Sequence[str], wanted: str, flag: str) -> int:
    found = [at for at, name in enumerate(names) if name == wanted] or usual_columns(
        names, {fold(wanted)}
    )
    if not found:
        raise RowError(
            f"{option(flag)} names the column {show(wanted)}, but the columns are "
            f"{show_all(names)}."
        )
    if len(found) > 1:
        raise RowError(f"Several columns are named {show(wanted)}. Rename all but one.")
    return found[0]


def only_column(names: Sequence[str], candidates: list[int], role: str, flag: str) -> int:
    if len(candidates) > 1:
        remedy = f"Choose one with {option(flag)}" if is_offered(flag) else "Pass only one of them"
        raise RowError(
            f"Several columns could hold the {role}: {show_all([names[at] for at in candidates])}. "
            f"{remedy}."
        )
    return candidates[0]
