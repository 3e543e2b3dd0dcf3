"""`warnings.catch_warnings` with the arguments that Python 3.11 gave it."""

import warnings
from contextlib import contextmanager


@contextmanager
def catch_warnings(*, record=False, action=None, category=Warning):
    with warnings.catch_warnings(record=record) as caught:
        if action is not None:
            warnings.simplefilter(action, category)
        yield [] if caught is None else caught
