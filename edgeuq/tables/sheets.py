"""A sheet of rows to label. Its column `draw` says how each was drawn, and survives any editor."""

import base64
import hashlib
import math
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from edgeuq.errors import RowError, warn
from edgeuq.tables.columns import fold
from edgeuq.tables.results.lines import unguarded
from edgeuq.tables.table import Block, Table, show

ID, LABEL, DRAW = "id", "label", "draw"
_LAYOUT, _CHECK_BYTES = struct.Struct("<8sHIIHIeee"), 5
_DRAW = re.compile(r"d[a-z2-7]{56}")
# No spreadsheet takes these for a date, a flag or a number that it would round.
_SAFE_ID = re.compile(
    r"[1-9]\d{0,10}|(?=(.*[a-z]){3})\w[-\w]{23,}"
    r"|(?!jan|feb|m[aä][iry]|apr|ju[ln]|aug|sep|o[ck]t|nov|de[cz]|true$|false$)[a-z].{4,}",
    re.I,
)
_SURPRISE = 6  # standard deviations


class Draw(NamedTuple):
    id_hash: bytes
    time_hash: int  # which tells apart results whose clients gave them one id
    sheet: int  # a random number for each sample
    drawn: int  # the rows of that sample
    stratum: int
    of_stratum: int  # how many of them came from it
    weight: float  # 1 in a plain random sample
    heaviest: float  # that any row could have had
    heaviest_accepted: float

    def text(self) -> str:
        packed = _LAYOUT.pack(*self)
        return "d" + base64.b32encode(packed + hash_of(packed, _CHECK_BYTES)).decode().lower()


def hash_of(cell: Any, size: int = 8) -> bytes:
    return hashlib.blake2b(ascii(cell).encode(), digest_size=size).digest()


def id_hash(cell: Any) -> bytes:
    """The same after a spreadsheet or pandas has saved it."""
    return hash_of(str(cell).strip().lstrip("'").removesuffix(".0"))


def id_cell(name: Any) -> str:
    return str(name) if _SAFE_ID.fullmatch(str(name)) else f"'{name}"


def _read_draw(cell: Any) -> Draw | None:
    if not _DRAW.fullmatch(text := str(cell).strip().lower()):
        return None
    packed, check = (
        (both := base64.b32decode(text[1:].upper()))[:-_CHECK_BYTES],
        both[-_CHECK_BYTES:],
    )
    return Draw(*_LAYOUT.unpack(packed)) if hash_of(packed, _CHECK_BYTES) == check else None


def has_sheets_columns(table: Table) -> bool:
    return {ID, DRAW} <= set(map(fold, table.names or ()))


def cells_of(table: Table) -> dict[str, list[Any]]:
    """All of them, by column."""
    table.used.update(range(table.width))
    columns: list[list[Any]] = [[] for _ in table.names or ()]
    for block in (each for each in table.blocks if each.row_count):
        for at, why in block.broken.items():
            raise RowError(f"Row {len(columns[0]) + at + 1}: {why}.", len(columns[0]) + at + 1)
        for at, cells in enumerate(columns):
            cells += map(unguarded, block.columns[at])
    own = (fold(name) if fold(name) in (ID, LABEL, DRAW) else name for name in table.names or ())
    return dict(zip(own, columns, strict=True))


def drawn_rows(cells: dict[str, list[Any]], has_label: Sequence[bool]) -> dict[int, Draw]:
    """By place, the labelled rows that are a random sample."""
    draws: dict[int, Draw] = {}
    known, strangers = set(), 0
    for at, (name, text) in enumerate(zip(cells[ID], cells[DRAW], strict=True)):
        if not has_label[at]:
            continue
        if (draw := _read_draw(text)) is None:
            strangers += 1
        elif draw.id_hash != id_hash(name):
            raise RowError(
                f"Row {at + 1}: the id {show(name)} does not belong with its `{DRAW}`. Sort whole "
                "rows, and leave both columns as they were.",
                at + 1,
            )
        elif draw not in known:
            known.add(draw)
            draws[at] = draw
    if strangers:
        warn(f"Left out {strangers:,} labelled rows that `edgeuq sample` did not draw.")
    by_sheet = defaultdict(list)
    for draw in known:
        by_sheet[draw.sheet].append(draw)
    if any(map(_is_chosen, by_sheet.values())):
        raise RowError(
            "The rows that have a label are no random part of the sheet: some kinds of result, "
            "such as the deferred ones, have far more than their share. Label the others too."
        )
    return draws


def _is_chosen(draws: Sequence[Draw]) -> bool:
    """Pearson's test of the labels in each stratum, against the rows that were drawn from it."""
    drawn, share = draws[0].drawn, len(draws) / draws[0].drawn
    strata = Counter((each.stratum, each.of_stratum) for each in draws)
    counts = [(size, count) for (_, size), count in strata.items() if size * share >= 3]
    counts.append((drawn - sum(size for size, _ in counts), len(draws) - sum(n for _, n in counts)))
    gaps = [(count - size * share) ** 2 / max(size * share, 3) for size, count in counts]
    return sum(gaps) > (1 - share) * (len(gaps) + _SURPRISE * math.sqrt(2 * len(gaps))) + 1


def at_equal_chances(table: Table) -> Table:
    """A sheet's labelled rows, thinned to a plain random sample. Any other table keeps its rows."""
    cells = cells_of(table)
    names, columns = list(cells), list(cells.values())
    if any(map(_read_draw, cells[DRAW])):
        labels = (
            [cells[LABEL]] if LABEL in cells else columns[names.index(DRAW) - 1 : names.index(DRAW)]
        )
        draws = drawn_rows(cells, [bool(str("" if c is None else c).strip()) for c in labels[0]])
        rows = [
            at
            for at, draw in draws.items()
            if int.from_bytes(hash_of(draw, 4), "little") < 2**32 * draw.weight / draw.heaviest
        ]
        if not (names := [name for name in names if name not in (ID, DRAW)])[1:]:
            raise RowError("This sheet holds no inputs. Name them with `--keep` when you log.")
        if len(rows) < len(draws):
            warn(
                f"Took {len(rows):,} of the sheet's {len(draws):,} labelled rows, so that each had "
                "the same chance."
            )
        columns = [[cells[name][at] for at in rows] for name in names]
    return replace(table, names=names, width=len(names), blocks=iter([Block(columns)]))
