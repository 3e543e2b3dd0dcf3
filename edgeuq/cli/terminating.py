"""SIGTERM as an exception, which unwinds as Ctrl-C does: partial files go."""

import os
import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

_LOOK_SECONDS = 0.5


class Terminated(KeyboardInterrupt):
    """No handler of errors sees it."""


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    ended = threading.Event()

    def repeat_if_lost(raised: "weakref.ref[Terminated]") -> None:
        """Python drops what a finaliser raises, and a library's bare `except` may do so too."""
        while not ended.wait(_LOOK_SECONDS):
            if raised() is None:
                os.kill(os.getpid(), signal.SIGTERM)
                return

    def watched(stop: Terminated) -> Terminated:
        threading.Thread(target=repeat_if_lost, args=(weakref.ref(stop),), daemon=True).start()
        return stop

    def terminate(number: int, frame: object) -> NoReturn:
        raise watched(Terminated())  # a variable here would keep it alive through its traceback

    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        ended.set()
        signal.signal(signal.SIGTERM, previous)
