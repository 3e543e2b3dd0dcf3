"""Whether a row of numbers fits a model, and in what shape."""

import math
from collections.abc import Sequence

from edgeuq import limits
from edgeuq.errors import EdgeuqError
from edgeuq.tables.rows import RowSpec
from edgeuq.tables.table import show_all


def row_width(spec: RowSpec) -> int | None:
    """How many numbers make a row, unless an axis may have any length."""
    if spec.features:
        return len(spec.features)
    return None if None in spec.shape else math.prod(size or 0 for size in spec.shape)


def fit_shape(found: tuple[int, ...], spec: RowSpec) -> tuple[int, ...] | None:
    """The model's shape for rows of shape `found`, if only folding or unit axes part them."""
    wanted = spec.shape or ((len(spec.features),) if spec.features else ())
    size = math.prod(found)
    if len(found) == len(wanted) and all(
        axis in (None, length) for axis, length in zip(wanted, found, strict=True)
    ):
        return found if size else None
    rest = size // math.prod(axis or 1 for axis in wanted)
    shape = tuple(axis or rest for axis in wanted)
    if not size or wanted.count(None) > 1 or math.prod(shape) != size:
        return None
    # [32, 32, 3] has the size of [3, 32, 32], but reshaping it would scramble the picture.
    long_found, long_shape = ([axis for axis in axes if axis > 1] for axes in (found, shape))
    return shape if len(found) <= 1 or long_found == long_shape else None


def wrong_width(names: Sequence[str], spec: RowSpec) -> EdgeuqError:
    return EdgeuqError(
        f"The model takes {describe_row(spec)}, but the data has {len(names)} input "
        f"{'column' if len(names) == 1 else 'columns'}: {show_all(names) or 'none'}. "
        "Add what is missing, or set others aside with --label-column or --keep."
    )


def check_row_size(count: int) -> None:
    if count > limits.MAX_ROW_CHARACTERS:
        raise EdgeuqError(
            f"A row holds {count:,} numbers, more than the limit of "
            f"{limits.MAX_ROW_CHARACTERS:,}. Check that the first axis counts the rows."
        )


def describe_row(spec: RowSpec) -> str:
    if spec.features or (len(spec.shape) == 1 and spec.shape[0]):
        return f"rows of {len(spec.features) or spec.shape[0]} numbers"
    return f"rows of shape [{', '.join(str(axis or 'any') for axis in spec.shape)}]"
