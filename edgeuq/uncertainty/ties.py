"""Placing a threshold where rounding cannot carry rows across it.

A forest or a nearest-neighbour model gives a few distinct scores, each to a whole block of rows.
Their last digits differ between a row alone, a batch, a pack and a device.
"""

import math

from edgeuq.arrays import Array

_ROUNDING = 1e-5  # of float32, through a model
_WIDEST = 0.03  # wider than fp16 rounds, and too narrow to reach a score that the rows lack
_NEAR_ZERO = 1e-6


def clear_above(
    ascending: Array, at: int, least: float = 0.0, rounding: float = _ROUNDING
) -> float:
    """Just above that value, or well above it and all that tie with it.

    `least` is the rounding of such values however small they are.
    """

    def size(value: float) -> float:
        return min(abs(value), abs(1 - value))  # near 1, a share's digits are those of the rest

    def reach(value: float) -> float:
        return value + max(rounding * size(value), least, 2 * math.ulp(value) * bool(value))

    last = at
    while (end := int(ascending.searchsorted(reach(float(ascending[last])), "right")) - 1) > last:
        last = end
    value = float(ascending[last])
    if not last or reach(float(ascending[last - 1])) < value:
        return reach(value)
    gap = float(ascending[last + 1]) - value if last + 1 < len(ascending) else math.inf
    return max(value + min(gap / 2, max(_WIDEST * size(value), _NEAR_ZERO)), reach(value))
