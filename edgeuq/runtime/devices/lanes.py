"""Batches side by side, each on a core of its own.

One batch on all cores is the quickest way to one answer. But its threads wait for each other at
every operator, and all but one are idle while a picture is decoded. Many batches do better apart.
"""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Batch = TypeVar("Batch")
Result = TypeVar("Result")


class _Lane(threading.local):
    count = 0  # of the lanes that this thread is one of


LANE = _Lane()


def in_lanes(
    work: Callable[[Batch], Result], batches: Sequence[Batch], lanes: int
) -> Iterator[Result]:
    """As `map`, and so the error that it raises is that of the earliest batch."""
    from concurrent.futures import Future, ThreadPoolExecutor

    pool = ThreadPoolExecutor(lanes, initializer=setattr, initargs=(LANE, "count", lanes))
    running: deque[Future[Result]] = deque()
    try:
        for batch in batches:
            running.append(pool.submit(contextvars.copy_context().run, work, batch))
            if len(running) > 4 * lanes:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
