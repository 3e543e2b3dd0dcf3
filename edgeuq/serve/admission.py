"""The memory that requests share. Where it is full, the large and the stalled give way."""

import asyncio
import ctypes
import sys
import time
from collections.abc import Callable

import anyio
from starlette.requests import ClientDisconnect, Request

from edgeuq.serve.requests import Refusal

MOST_BYTES = 2**24  # of a body
MOST_PARSED_BYTES = 2**26  # with its answer
MOST_ANSWER_BYTES = 2**25
QUEUE_REQUESTS = 256  # that have arrived, and are not yet scored
QUEUE_BYTES = 3 * 2**24  # of bodies
QUEUE_PARSED_BYTES = 2**26 + 2**22  # of what they parse to, and of answers
BODY_SECONDS = 30
_STALLED_SECONDS = 2
_LARGE = 2**22
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None

# What Python takes for the value that each of these marks in JSON, and its copies in reading it.
_PARSED_BYTES = {b",": 40, b".": 24, b"[": 60, b"{": 200, b":": 200, b'"': 24}


class Room:
    """So many bytes. Only the event loop uses it."""

    def __init__(self, size: int, what: str) -> None:
        self._size = size
        self._what = what
        self._used = 0
        self._held: dict[Visit, int] = {}

    def take(self, visit: "Visit", amount: int, expected: int = 0) -> None:
        """`expected` is what the visit will come to hold in all."""
        held = self._held.get(visit, 0) + amount
        while self._used + amount > self._size:
            weaker = [
                other
                for other, size in self._held.items()
                if other is not visit and (size > 2 * max(held, expected) or other.is_stalled)
            ]
            if not weaker:
                raise queue_is_full(self._size, self._what)
            max(weaker, key=self._held.__getitem__).evict()
        self._used += amount
        self._held[visit] = held

    def release(self, visit: "Visit") -> int:
        held = self._held.pop(visit, 0)
        self._used -= held
        return held


class Admission:
    def __init__(self) -> None:
        self.visits: set[Visit] = set()
        self.wire = Room(QUEUE_BYTES, "bytes")
        self.parsed = Room(QUEUE_PARSED_BYTES, "bytes of rows and answers")


class Visit:
    """One request, from its headers until its answer has been sent."""

    def __init__(self, admission: Admission, request: Request) -> None:
        self._admission = admission
        self._request = request
        self._waits_since: float | None = time.monotonic()  # for its client
        self._parsed = 0
        self.scope = anyio.CancelScope()
        self._stop: Callable[[], None] = self.scope.cancel
        admission.visits.add(self)

    @property
    def is_stalled(self) -> bool:
        since = self._waits_since
        return since is not None and time.monotonic() - since > _STALLED_SECONDS

    async def body(self) -> bytes:
        """What its headers rule out is refused at once. The rest counts only as it arrives."""
        headers, visits = self._request.headers, self._admission.visits
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(415, "The body is compressed. Send it as it is.")
        _check_size(stated := int(headers.get("content-length", 0)))
        content = bytearray()
        try:
            with anyio.fail_after(BODY_SECONDS):
                async for chunk in self._request.stream():
                    _check_size(len(content) + len(chunk))
                    self._admission.wire.take(self, len(chunk), stated)
                    content += chunk
        except (TimeoutError, ClientDisconnect) as error:
            raise Refusal(
                408, f"The body did not arrive within {BODY_SECONDS} s. Send it again."
            ) from error
        is_crowded = len(visits) > QUEUE_REQUESTS
        if is_crowded and sum(each._waits_since is None for each in visits) >= QUEUE_REQUESTS:
            raise queue_is_full(QUEUE_REQUESTS, "requests")
        self._waits_since = None
        return bytes(content)

    def make_room_to_parse(self, text: bytes) -> None:
        is_plain = text.isascii() and b"\\u" not in text  # one emoji widens its whole string
        size = (2 if is_plain else 9) * len(text)
        self.make_room(size + sum(each * text.count(mark) for mark, each in _PARSED_BYTES.items()))

    def make_room(self, size: int) -> None:
        self._parsed += size
        if self._parsed > MOST_PARSED_BYTES:
            raise Refusal(
                413,
                f"The body has so many values that it would take {self._parsed:,} bytes to read "
                f"and answer, and the limit is {MOST_PARSED_BYTES:,}. Split it.",
            )
        self._admission.parsed.take(self, size)

    def make_room_to_answer(self, rows: int, bytes_a_row: int) -> None:
        if rows > 1 and rows * bytes_a_row > MOST_ANSWER_BYTES:
            raise Refusal(
                413,
                f"An answer may hold {MOST_ANSWER_BYTES:,} bytes, which for this model is "
                f"{max(MOST_ANSWER_BYTES // bytes_a_row, 1):,} rows. Split the request.",
            )
        self.make_room(min(rows * bytes_a_row, MOST_ANSWER_BYTES))

    def start_answer(self, size: int) -> None:
        """From here on it holds the answer alone, and can only give way by being cut off."""
        self._release()
        self._admission.parsed.take(self, size)
        self._waits_since, self._stop = time.monotonic(), self._request.state.abort

    def evict(self) -> None:
        self._release()
        self._stop()

    def end(self) -> None:
        self._release()
        self._admission.visits.discard(self)

    def _release(self) -> None:
        if self._admission.wire.release(self) + self._admission.parsed.release(self) > _LARGE:
            asyncio.get_running_loop().call_soon(give_back_memory)


def give_back_memory() -> None:
    """glibc keeps what each thread has freed, so that their peaks would add up."""
    if _TRIM is not None:
        _TRIM(0)


def queue_is_full(size: int, what: str) -> Refusal:
    return Refusal(429, f"The queue is full: it holds {size:,} {what}. Try again shortly.")


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise Refusal(413, f"A request may hold {MOST_BYTES:,} bytes. Send fewer or smaller rows.")
