"""One thread scores. Requests that arrive while it is busy go through the model together.

A large request goes a piece at a time, and takes turns with the others.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from queue import Empty, SimpleQueue

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import RowError, holding_warnings
from edgeuq.runtime.engine import warn_of_truncation
from edgeuq.runtime.plan import ScorePlan
from edgeuq.runtime.stream import Scored, rows_per_part, score_part
from edgeuq.serve.admission import give_back_memory
from edgeuq.serve.costs import turn_shares
from edgeuq.serve.requests import Answer, Asked, Refusal, read_asked
from edgeuq.tables import ReadOptions, Rows

_FULL_BATCH = 128  # rows; more would only make the first requests wait for the last
_SMALL = 1 / 8  # of a turn


@dataclass(eq=False)
class Ticket:
    """A request on its way through the scoring thread."""

    asked: Asked
    plan: ScorePlan  # of the version that was served when it arrived
    done: "asyncio.Future[None]"
    is_gone: Callable[[], bool]  # its client
    outcome: Answer | Exception = field(init=False)


class Batcher:
    """`run` is the scoring thread. `on_scored` hears of each batch's fields."""

    def __init__(
        self, reading: ReadOptions, on_scored: Callable[[ScorePlan, dict[str, Array]], None]
    ) -> None:
        self._reading = reading
        self._on_scored = on_scored
        self._waiting: SimpleQueue[Ticket | None] = SimpleQueue()
        self._large: deque[tuple[Ticket, Iterator[bool]]] = deque()
        self._is_stopping = False

    async def answer(self, asked: Asked, plan: ScorePlan, is_gone: Callable[[], bool]) -> Answer:
        ticket = Ticket(asked, plan, asyncio.get_running_loop().create_future(), is_gone)
        self._waiting.put(ticket)
        await ticket.done
        if isinstance(ticket.outcome, Exception):
            try:
                raise ticket.outcome
            finally:
                del ticket.outcome  # whose traceback holds the ticket, and so the rows, in a cycle
        return ticket.outcome

    def stop(self) -> None:
        self._is_stopping = True
        self._waiting.put(None)

    def run(self) -> None:
        while not self._is_stopping:
            self._score_small()
            self._score_a_piece()

    def _score_small(self) -> None:
        read = self._next_batch()
        for plan in dict.fromkeys(each.ticket.plan for each in read):
            self._settle(plan, [each for each in read if each.ticket.plan is plan])
        _wake([each.ticket for each in read])

    def _score_a_piece(self) -> None:
        # Those that gave way have lost their room, so their rows must go at once.
        self._large = deque(each for each in self._large if not each[0].done.cancelled())
        if not self._large:
            return
        ticket, pieces = self._large.popleft()
        try:
            if next(pieces, False):
                self._large.append((ticket, pieces))
                return
        except Exception as error:
            ticket.outcome = error
        _wake([ticket])

    def _next_batch(self) -> list["_Read"]:
        """Unless there is other work, it waits for one request. It takes as many as are there."""
        small: list[_Read] = []
        rows, share = 0, 0.0
        for count in range(_FULL_BATCH):
            try:
                ticket = self._waiting.get(block=not (count or self._large))
            except Empty:
                break
            if ticket is None or ticket.done.cancelled():
                continue
            try:
                read = _Read(ticket, self._reading)
            except Exception as error:
                ticket.outcome = error
                _wake([ticket])
                continue
            if read.share > _SMALL:
                self._large.append((ticket, self._in_pieces(read)))
                continue
            small.append(read)
            rows, share = rows + len(read.rows), share + read.share
            if rows >= _FULL_BATCH or share >= 1:
                break
        return small

    def _in_pieces(self, read: "_Read") -> Iterator[bool]:
        """It pauses between pieces. Nothing is counted of a request that fails in a later one."""
        plan, rows = read.ticket.plan, read.rows
        turns = np.cumsum([0, *read.shares[:-1]]).astype(int)
        parts: list[Scored] = []
        for positions in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(turns)) + 1):
            if parts:
                yield True
            if read.ticket.is_gone():
                raise Refusal(408, "The client has gone.")
            parts.append(_scored(plan, rows.take(positions), read.skips))
            if read.share >= 1 / 2:
                give_back_memory()
        scored = _together(parts, rows)
        with holding_warnings() as warned:
            warn_of_truncation(plan.engine, scored.truncated, len(scored.chunk))
        read.ticket.outcome = Answer(scored.chunk, scored.fields, read.warnings + warned)
        self._on_scored(plan, scored.fields)

    def _settle(self, plan: ScorePlan, read: list["_Read"]) -> None:
        if len(read) > 1:
            # Some faults show only in the model. Each request then runs alone, and meets its own.
            with suppress(Exception):
                self._score(plan, [each for each in read if len(each.rows)])
                read = [each for each in read if not len(each.rows)]
        for each in read:
            try:
                self._score(plan, [each])
            except Exception as error:
                each.ticket.outcome = error

    def _score(self, plan: ScorePlan, requests: Sequence["_Read"]) -> None:
        if len(requests) == 1:
            (only,) = requests
            scored = _scored(plan, only.rows, only.skips)
            only.rows = scored.chunk
        else:
            scored = _scored(plan, _joined([each.rows for each in requests]), False)
        end, fields = 0, scored.fields
        for each in requests:
            own = slice(end, end := end + len(each.rows))
            with holding_warnings() as warned:
                if scored.truncated and len(requests) == 1:
                    warn_of_truncation(plan.engine, scored.truncated, len(each.rows))
                elif scored.truncated:
                    cut = plan.engine.prepare(each.rows.inputs).truncated
                    warn_of_truncation(plan.engine, cut, len(each.rows))
            part = {name: values[own] for name, values in fields.items()}
            each.ticket.outcome = Answer(each.rows, part, each.warnings + warned)
        self._on_scored(plan, fields)


class _Read:
    """A request whose rows are fit to score, as far as can be told without the model."""

    def __init__(self, ticket: Ticket, reading: ReadOptions) -> None:
        self.ticket = ticket
        self.skips = reading.on_error == "skip" and ticket.asked.may_skip
        # What would warn a Python caller goes to the client, and not into the server's log.
        with holding_warnings() as self.warnings:
            self.rows = read_asked(ticket.asked, ticket.plan.engine.modality, reading)
        if self.rows.errors and not self.skips:
            row = min(self.rows.errors)
            raise RowError(self.rows.errors[row], row)
        self.shares = turn_shares(self.rows, ticket.plan.engine.modality)
        self.share = sum(self.shares)


def _scored(plan: ScorePlan, rows: Rows, skips: bool) -> Scored:
    """Rows that fail only now are among its errors."""
    parts = [score_part(plan, piece, skips) for piece in rows.pieces(rows_per_part(plan))]
    return parts[0] if len(parts) == 1 else _together(parts, rows)


def _together(parts: Sequence[Scored], whole: Rows) -> Scored:
    scored = [part for part in parts if len(part.chunk)] or parts
    fields = {name: np.concatenate([p.fields[name] for p in scored]) for name in parts[0].fields}
    late = {row: why for part in parts for row, why in part.chunk.errors.items()}
    numbers = np.concatenate([part.chunk.numbers for part in parts])
    # The inputs have served, and are let go.
    rows = Rows(
        numbers, numbers, kept=whole.kept, errors=dict(sorted((whole.errors | late).items()))
    )
    return Scored(rows, fields, sum(part.truncated for part in parts))


def _joined(parts: Sequence[Rows]) -> Rows:
    inputs = [part.inputs for part in parts]
    is_array = isinstance(inputs[0], np.ndarray)
    return Rows.numbered(np.concatenate(inputs) if is_array else list(chain(*inputs)))


def _wake(tickets: Sequence[Ticket]) -> None:
    def settle() -> None:
        for ticket in tickets:
            if not ticket.done.cancelled():
                ticket.done.set_result(None)

    if tickets:
        with suppress(RuntimeError):  # a second Ctrl-C has closed the loop
            tickets[0].done.get_loop().call_soon_threadsafe(settle)
