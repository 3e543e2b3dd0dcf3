"""The one rule for advice. What a user pays is rows deferred, and time."""

from collections.abc import Sequence
from typing import NamedTuple

ALLOWANCE = 0.05
_SAME_TIME = 1.1  # times that are this close differ by no more than two runs of one bundle do
_SAME_PRICE = 0.01


class Offer(NamedTuple):
    """`price` is the share of rows deferred. Where none are, it is the log of the mean size of the
    sets or intervals, so that the allowance is 5% of that."""

    price: float
    milliseconds: float


def is_affordable(price: float, reference: float) -> bool:
    return price <= reference + ALLOWANCE


def choose(offers: Sequence[Offer], reference: float) -> int:
    """The place of the fastest that is affordable. Of equals, the cheapest, and then the first."""
    fitting = {at: each for at, each in enumerate(offers) if is_affordable(each.price, reference)}
    limit = _SAME_TIME * min(each.milliseconds for each in fitting.values())
    prices = {at: each.price for at, each in fitting.items() if each.milliseconds <= limit}
    return next(at for at, price in prices.items() if price <= min(prices.values()) + _SAME_PRICE)
