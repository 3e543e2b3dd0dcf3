"""The draws and the truth of a whole file at once, which is what fitting needs."""

from collections.abc import Callable, Sequence

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle
from edgeuq.errors import BadRowError
from edgeuq.runtime.engine import Engine, Method
from edgeuq.runtime.request import warn_of_truncation
from edgeuq.runtime.stream import numbered
from edgeuq.tables import Chunk, match_labels, parse_targets
from edgeuq.uncertainty.summary import Draws

# Called with a step's name, and the share of it that is done, where known.
ShowStep = Callable[[str, float | None], None]


def read_truth(rows: Chunk, bundle: Bundle) -> Array | None:
    """Class indices or regression targets; None where the file has no labels."""
    if rows.labels is None:
        return None
    if names := bundle.manifest.labels:
        return match_labels(rows.labels, rows.rows, names)
    return parse_targets(rows.labels, rows.rows)


def draw_all(
    engine: Engine, rows: Chunk, methods: tuple[Method, ...], views: Sequence[str], show: ShowStep
) -> list[Draws]:
    count, done = len(rows.rows), 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        show(f"Encoding {count:,} rows", done / count)

    try:
        drawn = engine.draw(engine.prepare(rows.inputs), methods, views, advance)
    except BadRowError as error:
        raise numbered(error, rows.rows) from error
    warn_of_truncation(engine, drawn[0].truncated, count)
    return drawn
