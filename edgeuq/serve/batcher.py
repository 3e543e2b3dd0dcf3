"""One thread scores. Requests that arrive while it is busy go through the model together."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from queue import Empty, SimpleQueue

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import RowError
from edgeuq.runtime.engine import warn_of_truncation
from edgeuq.runtime.plan import ScorePlan
from edgeuq.runtime.stream import rows_per_part, score_part
from edgeuq.serve.requests import Answer, Asked, noting_warnings, read_asked
from edgeuq.tables import ReadOptions, Rows

_FULL_BATCH = 128  # rows; more would only make the first requests wait for the last


@dataclass(eq=False)
class Ticket:
    """A request on its way through the scoring thread."""

    asked: Asked
    plan: ScorePlan  # of the version that was served when it arrived
    done: "asyncio.Future[None]"
    outcome: Answer | Exception = field(init=False)


class Batcher:
    """`run` is the scoring thread. `on_scored` hears of each batch's fields."""

    def __init__(
        self, reading: ReadOptions, on_scored: Callable[[ScorePlan, dict[str, Array]], None]
    ) -> None:
        self._reading = reading
        self._on_scored = on_scored
        self._waiting: SimpleQueue[Ticket | None] = SimpleQueue()

    async def answer(self, asked: Asked, plan: ScorePlan) -> Answer:
        ticket = Ticket(asked, plan, asyncio.get_running_loop().create_future())
        self._waiting.put(ticket)
        await ticket.done
        if isinstance(ticket.outcome, Exception):
            raise ticket.outcome
        return ticket.outcome

    def stop(self) -> None:
        self._waiting.put(None)

    def run(self) -> None:
        while tickets := self._next_batch():
            for plan in dict.fromkeys(ticket.plan for ticket in tickets):
                self._settle(plan, [ticket for ticket in tickets if ticket.plan is plan])
            with suppress(RuntimeError):  # a second Ctrl-C has closed the loop
                tickets[0].done.get_loop().call_soon_threadsafe(_wake, tickets)
            del tickets, plan  # or an idle server would hold a model that it has replaced

    def _next_batch(self) -> list[Ticket]:
        """It waits for one request, and takes as many more as are there."""
        tickets: list[Ticket] = []
        rows = 0
        with suppress(Empty):
            while rows < _FULL_BATCH:
                if (ticket := self._waiting.get(block=not tickets)) is None:
                    self.stop()  # for the next call, if this one has found work
                    break
                tickets.append(ticket)
                rows += len(ticket.asked.inputs)
        return tickets

    def _settle(self, plan: ScorePlan, tickets: list[Ticket]) -> None:
        read = []
        for ticket in tickets:
            try:
                read.append(_Read(ticket, self._reading))
            except Exception as error:
                ticket.outcome = error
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
            only.rows, fields, truncated = _scored(plan, only.rows, only.skips)
        else:
            _, fields, truncated = _scored(plan, _joined([each.rows for each in requests]), False)
        end = 0
        for each in requests:
            own = slice(end, end := end + len(each.rows))
            if truncated:
                with noting_warnings(each.warnings):
                    cut = plan.engine.prepare(each.rows.inputs).truncated
                    warn_of_truncation(plan.engine, cut, len(each.rows))
            part = {name: values[own] for name, values in fields.items()}
            each.ticket.outcome = Answer(each.rows, part, each.warnings)
        self._on_scored(plan, fields)


class _Read:
    """A request whose rows are fit to score, as far as can be told without the model."""

    def __init__(self, ticket: Ticket, reading: ReadOptions) -> None:
        self.ticket = ticket
        self.skips = reading.on_error == "skip" and ticket.asked.may_skip
        self.warnings: list[str] = []
        with noting_warnings(self.warnings):
            self.rows = read_asked(ticket.asked, ticket.plan.engine.modality, reading)
        if self.rows.errors and not self.skips:
            row = min(self.rows.errors)
            raise RowError(self.rows.errors[row], row)


def _scored(plan: ScorePlan, rows: Rows, skips: bool) -> tuple[Rows, dict[str, Array], int]:
    """The rows, with any that failed only now among their errors; their fields; and a count of
    those that were cut."""
    parts = [score_part(plan, piece, skips) for piece in rows.pieces(rows_per_part(plan))]
    if len(parts) == 1:
        return parts[0].chunk, parts[0].fields, parts[0].truncated
    scored = [part for part in parts if len(part.chunk)] or parts
    fields = {name: np.concatenate([p.fields[name] for p in scored]) for name in parts[0].fields}
    rows = Rows(
        np.concatenate([part.chunk.numbers for part in parts]),
        _joined([part.chunk for part in scored]).inputs,
        kept=rows.kept,
        errors={row: why for part in parts for row, why in part.chunk.errors.items()},
    )
    return rows, fields, sum(part.truncated for part in parts)


def _joined(parts: Sequence[Rows]) -> Rows:
    inputs = [part.inputs for part in parts]
    is_array = isinstance(inputs[0], np.ndarray)
    return Rows.numbered(np.concatenate(inputs) if is_array else list(chain(*inputs)))


def _wake(tickets: Sequence[Ticket]) -> None:
    for ticket in tickets:
        if not ticket.done.cancelled():
            ticket.done.set_result(None)
