"""The code that runs in the cluster.

Ray Data cannot read from its driver, so the driver leaves numbered parcels of rows in a feed, and
the dataset is the stream of their numbers. A parcel stays until its results are back, so Ray may
repeat any step.

This module is sent by value and imports no edgeuq until it has checked the worker's, so that a
machine with another version, or none, can say so.
"""

import asyncio
import functools
import importlib
import pickle
import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import pyarrow
import ray
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

_WATCH_SECONDS = 1
_ATTEMPTS = 4  # Ray would try for ever with rows that kill each worker that takes them


class ParcelFeed:
    """An actor beside the driver. Each reference comes in a list, or Ray would fetch it."""

    def __init__(self, job: list[Any]) -> None:
        self._job = job
        self._parcels: dict[int, list[Any]] = {}
        self._attempts: Counter[int] = Counter()
        self._count = 0
        self._added = asyncio.Event()

    async def add(self, number: int, parcel: list[Any]) -> None:
        self._parcels[number] = parcel
        self._count = max(self._count, number + 1)
        self._added.set()

    async def remove(self, number: int) -> None:
        del self._parcels[number], self._attempts[number]

    async def count(self, known: int) -> int:
        """How many parcels there have been, after a short wait for more than `known`."""
        if self._count <= known:
            self._added.clear()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._added.wait(), _WATCH_SECONDS)
        return self._count

    async def job(self) -> list[Any]:
        return self._job

    async def attempt(self, number: int) -> list[Any] | None:
        self._attempts[number] += 1
        return self._parcels[number] if self._attempts[number] <= _ATTEMPTS else None


class ParcelNumbers(Datasource):
    """Never ends: the driver stops reading once it has every result."""

    def __init__(self, feed: Any, first: int, needs: Mapping[str, int], workers: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._read = functools.partial(_numbers, feed, first, needs, workers)

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *others: Any, **more: Any) -> list[ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
        read = self._read
        return [ReadTask(lambda: read(), unknown)]


def _numbers(feed: Any, first: int, needs: Mapping[str, int], workers: int) -> Iterator[Any]:
    while True:
        count = ray.get(feed.count.remote(first))
        for number in range(first, count):
            yield pyarrow.table({"number": [number]})
        if count <= first and room_for_workers(needs) < workers:
            # Ray would keep a lost machine's rows for its workers, until it is replaced.
            raise RuntimeError("The cluster has shrunk.")
        first = max(first, count)


def room_for_workers(needs: Mapping[str, int]) -> int:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return sum(int(min(has.get(name, 0) // needs[name] for name in needs)) for has in nodes)


class Worker:
    """Loads the model once, and answers each number with its results or an error."""

    def __init__(self, feed: Any, version: str) -> None:
        self._feed = feed
        self._version = version
        self._plan: Any = None

    def __call__(self, batch: Any) -> Any:
        answers = [pickle.dumps(self._answer(number)) for number in batch["number"].to_pylist()]
        return batch.append_column("answer", pyarrow.array(answers, pyarrow.large_binary()))

    def _answer(self, number: int) -> Any:
        parcel = ray.get(self._feed.attempt.remote(number))
        if parcel is None:
            return (
                f"{_ATTEMPTS} Ray workers in turn died on the same rows, probably out of memory. "
                "Use fewer workers, smaller batches or fewer samples."
            )
        # Not in __init__, so that dying of the model's size counts as an attempt too.
        if self._plan is None and (problem := self._load()):
            return problem
        from edgeuq.errors import EdgeuqError
        from edgeuq.spelling import spelling_flags

        try:
            with spelling_flags(self._job.as_flags):
                return ray.get(parcel[0]).score(self._plan, self._job.skip_bad_rows)
        except EdgeuqError as error:
            return error

    def _load(self) -> str | None:
        where = f"The Ray worker on {socket.gethostname()}"
        remedy = f"Install edgeuq {self._version} where Ray runs, on every machine."
        try:
            edgeuq = importlib.import_module("edgeuq")  # the worker's, of any release
        except ImportError as error:
            return f"{where} cannot import {error.name}. {remedy}"
        if edgeuq.__version__ != self._version:
            return f"{where} has edgeuq {edgeuq.__version__}. {remedy}"
        parcel = ray.get(ray.get(self._feed.job.remote())[0])
        try:
            self._plan = parcel.open()
        except (edgeuq.EdgeuqError, OSError) as error:
            return f"{where} cannot load the model. {error}"
        self._job = parcel.job
        return None
