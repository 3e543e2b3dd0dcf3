"""Stepping in between any two of a program's calls to the file system."""

import io
import sys
from contextlib import contextmanager

NEEDING_SPACE = {"write", "flush", "fsync", "mkdir", "rename", "replace"}
# A file that is created is then written to or locked, so `open` would add no new state.
CHANGING = {*NEEDING_SPACE, "sendfile", "unlink", "rmdir", "flock"}
READING = {"open", "read", "stat", "lstat"}


@contextmanager
def before_call(number, action, names=CHANGING):
    """Run `action` just before that call, counted from 0. The list given holds the calls seen."""
    seen = []

    def watch(frame, event, function):
        if event != "c_call" or function.__name__ not in names:
            return
        owner = function.__self__
        if isinstance(owner, io.IOBase) or function.__module__ in ("posix", "io", "_io", "fcntl"):
            seen.append(function.__name__)
            if len(seen) == number + 1:
                action()

    sys.setprofile(watch)
    try:
        yield seen
    finally:
        sys.setprofile(None)
