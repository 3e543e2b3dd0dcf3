"""Telling objects that they now live in a forked child, where every other thread has gone."""

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def forked(self) -> None:
        """Replace each lock, which a lost thread may hold, and let go of what the parent owns."""


_WATCHING: weakref.WeakSet[ForkAware] = weakref.WeakSet()


def watch_for_forks(watcher: ForkAware) -> None:
    _WATCHING.add(watcher)


def _tell_all() -> None:
    for watcher in list(_WATCHING):
        watcher.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tell_all)
