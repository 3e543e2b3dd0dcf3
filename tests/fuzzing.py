"""Seeded damage to files. EDGEUQ_FUZZ=50 runs 50 times as many cases; the first are the same."""

import json
import os
import random
import signal
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from edgeuq import EdgeuqError
from tests.backports import catch_warnings

_SPARE_BYTES = 2**30
_CPU_SECONDS = 20  # for a case that should take a hundredth of one

_NUMBERS = [-1, 0, 1, 2, 3, 255, 2**20, 2**29, 2**40, 10**400, 1.5, -0.5, 1e-320, 1e300]
_NUMBERS += [float("nan"), float("inf")]
_TEXTS = ["", "x", "tokens", "batch", "\0", "\ud800", "../x", "%s{}", "$\\x$", "é" * 300]
_OTHERS = [None, True, False, [], {}, [0], ["tokens"], [[]], {"x": 1}]
_PIECES = [*(bytes([byte]) for byte in b'\0\t\n\r ",;|#-.[]{}\\\xff'), b"\xef\xbb\xbf", b'""']
_PIECES += [b"nan", b"1e999", b"null", b"\\ud800", b"9" * 5000, b"[" * 3000, b"\xff\xff\xff\x7f"]


def fuzz(cases, attempt):
    """Call `attempt(rng)` for each seed. It may succeed or raise a clear error, and no more."""
    outcomes, escaped = Counter(), {}
    with _bounded_memory(), catch_warnings(action="ignore"):
        for seed in range(cases * int(os.environ.get("EDGEUQ_FUZZ", 1))):
            try:
                with _bounded_time():
                    attempt(random.Random(seed))
                outcomes["read"] += 1
            except EdgeuqError as error:
                outcomes["refused"] += 1
                if len(str(error)) > 2000:
                    escaped.setdefault("long", f"seed {seed}: a long error, {str(error)[:200]}")
            except (Exception, _Hang) as error:
                place = _place(error)
                escaped.setdefault(place, f"seed {seed}: {place}: {error!r:.200}")
    print(dict(outcomes))
    assert not escaped, "\n".join(escaped.values())
    assert outcomes["read"] and outcomes["refused"]


def damaged_json(text, rng):
    """With one or two values replaced, dropped, repeated or swapped for another in the file."""
    document = json.loads(text)
    for _ in range(rng.choice([1, 1, 2])):
        places = list(_places(document))
        # By its key first, so that a long list does not take all the damage.
        chosen = rng.choice(sorted({name for name, _, _ in places}))
        _, parent, key = rng.choice([place for place in places if place[0] == chosen])
        value, way = parent[key], rng.random()
        if way < 0.1:
            del parent[key]
        elif way < 0.2 and isinstance(parent, list):
            parent.insert(rng.randrange(len(parent)), value)
        elif way < 0.2:
            parent[rng.choice(_TEXTS)] = parent.pop(key)
        elif way < 0.45:
            alike = [other[at] for _, other, at in places if type(other[at]) is type(value)]
            parent[key] = json.loads(json.dumps(rng.choice(alike)))
        elif way < 0.85 and type(value) in (int, float, str):
            parent[key] = rng.choice(_TEXTS if isinstance(value, str) else _NUMBERS)
        else:
            parent[key] = json.loads(json.dumps(rng.choice(_OTHERS + _NUMBERS[:3] + _TEXTS[:2])))
    return json.dumps(document)


def damaged_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, way = rng.randrange(len(content) + 1), rng.random()
        end = at + rng.choice([1, 1, 4, 30])
        if way < 0.3:
            content[at : at + 1] = rng.randbytes(1)
        elif way < 0.5:
            piece = rng.choice(_PIECES)[:4]
            content[at : at + len(piece)] = piece
        elif way < 0.75:
            content[at:at] = rng.choice(_PIECES)
        elif way < 0.85:
            del content[at:end]
        elif way < 0.95:
            content[at:at] = content[at:end]
        else:
            del content[at:]
    return bytes(content)


def _places(node, name=""):
    for key in node if isinstance(node, dict) else range(len(node)):
        own = key if isinstance(node, dict) else f"{name}[]"
        yield own, node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key], own)


def _place(error):
    frame, place = error.__traceback__, type(error).__name__
    while frame:
        if (module := frame.tb_frame.f_globals.get("__name__", "")).startswith("edgeuq"):
            place = f"{module}:{frame.tb_lineno}"
        frame = frame.tb_next
    return place


class _Hang(BaseException):
    pass


@contextmanager
def _bounded_time():
    def stop(number, frame):
        raise _Hang

    previous = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@contextmanager
def _bounded_memory():
    """Makes a huge allocation a MemoryError."""
    if sys.platform != "linux":
        yield
        return
    import resource

    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + _SPARE_BYTES, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
