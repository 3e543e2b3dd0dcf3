import signal
import time
from contextlib import suppress

import pytest

from edgeuq.cli import command
from edgeuq.cli.command import Terminated, unwinding_on_sigterm


@pytest.fixture(autouse=True)
def looking_often(monkeypatch):
    monkeypatch.setattr(command, "_LOOK_SECONDS", 0.01)


def test_a_sigterm_that_a_library_swallows_comes_again():
    before, swallowed = signal.getsignal(signal.SIGTERM), False
    with pytest.raises(Terminated), unwinding_on_sigterm():
        with suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
        swallowed = True
        time.sleep(60)
    assert swallowed and signal.getsignal(signal.SIGTERM) is before


def test_a_slow_clean_up_is_not_interrupted():
    cleaned = False
    with pytest.raises(Terminated), unwinding_on_sigterm():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            time.sleep(0.1)
            cleaned = True
    assert cleaned
