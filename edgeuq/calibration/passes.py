"""Going over all rows' draws more than once, without holding them all."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from edgeuq.runtime.encoded import EncodedRows, draw, encode_rows
from edgeuq.runtime.engine import Engine, Method, warn_of_truncation
from edgeuq.runtime.inputs import ShowStep, draw_all
from edgeuq.tables import Rows
from edgeuq.uncertainty.summary import Draws

_HELD_VALUES = 2**23  # up to this many, the draws are made once and kept
_PIECE_VALUES = 2**20


class RepeatedDraws:
    """Each pass gives the same consecutive pieces, with every method's draws for them.

    Where the draws are too many to keep, the encoder's features are kept instead and only the
    heads run again. Early exit, and heads that read every token, run the encoder again too.
    """

    def __init__(
        self,
        engine: Engine,
        rows: Rows,
        methods: tuple[Method, ...],
        views: Sequence[str],
        show: ShowStep,
    ) -> None:
        self._engine, self._methods, self._views, self._show = engine, methods, views, show
        values = sum(method.draws * method.head.output.width for method in methods)
        self._count, self._size = len(rows), max(1, _PIECE_VALUES // values)
        self._held: list[Draws] | None = None
        self._pieces: list[Rows] = []
        if len(rows) * values <= _HELD_VALUES:
            self._held = draw_all(engine, rows, methods, views, show)
            return
        graphs = [graph for head in engine.bundle.manifest.heads.values() for graph in head.graphs]
        is_encoded = isinstance(rows.inputs, EncodedRows)
        encodes = not (is_encoded or engine.early_exit or any(each.per_token for each in graphs))
        truncated = 0
        for piece in rows.pieces(self._size):
            show(f"Encoding {len(rows):,} rows", len(self._pieces) * self._size / len(rows))
            with piece.naming_bad_rows():
                if encodes:
                    encoded, cut = encode_rows(engine, piece.inputs)
                    piece = replace(piece, inputs=encoded)
                else:
                    cut = 0 if is_encoded else engine.prepare(piece.inputs).truncated
            truncated += cut
            self._pieces.append(piece)
        warn_of_truncation(engine, truncated, len(rows))

    def __iter__(self) -> Iterator[tuple[slice, list[Draws]]]:
        for at, start in enumerate(range(0, self._count, self._size)):
            rows = slice(start, min(start + self._size, self._count))
            if self._held is not None:
                yield rows, [each.take(np.arange(rows.start, rows.stop)) for each in self._held]
                continue
            self._show(f"Sampling {self._count:,} rows", start / self._count)
            piece = self._pieces[at]
            with piece.naming_bad_rows():
                drawn = draw(self._engine, piece.inputs, self._methods, self._views)
            yield rows, drawn
