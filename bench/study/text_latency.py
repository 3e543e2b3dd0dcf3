"""What one row costs with each method, timed in turn so that all share the machine's drift."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import bootstrap
from text_methods import ALL_LAYERS, METHODS

import edgeuq

_ALL_LAYER_ROWS = 10


def measure_latency(folder: Path, texts: list[str], ks: tuple[int, ...]) -> dict:
    """Milliseconds a row, as a mean with its bootstrap interval."""
    # One thread, as the idle pools of several sessions would slow whichever is being timed.
    models = {path.stem: edgeuq.load(path, threads=1) for path in folder.glob("*.edgeuq")}
    plain = models["plain"]
    calls = {
        name: partial(models[home].score, **options)
        for name, (home, options) in (METHODS | ALL_LAYERS).items()
        if home in models
    }
    slow = {name: calls.pop(name) for name in ALL_LAYERS if name in calls}
    calls[f"Mean MC, K = {ks[-1]}"] = partial(plain.score, method="mc", k=ks[-1])
    found = {"row": _in_turn(calls, texts)}
    if slow:
        found["sample"] = _in_turn({"softmax": calls["softmax"]} | slow, texts[:_ALL_LAYER_ROWS])
    # Without the encoder, which is the part that the paper computes once and caches.
    heads = {name: calls[name] for name in calls if name.startswith(("softmax", "Mean MC"))}
    found["head"] = _in_turn(heads, [plain.encode(text) for text in texts])
    return found


def _in_turn(calls: dict[str, Callable], rows: list) -> dict[str, list[float]]:
    random = np.random.default_rng(0)
    times = {name: [] for name in calls}
    warm_up = [max(rows, key=len), rows[0]]  # the longest row has the most masks to draw
    for row in warm_up + rows:
        for name in random.permutation(list(calls)):
            start = time.perf_counter()
            _ = calls[name](row).uncertainty
            times[name].append(1000 * (time.perf_counter() - start))
    timed = {name: each[len(warm_up) :] for name, each in times.items()}
    return {
        name: [np.mean(each), *bootstrap([each], np.mean, rng=0).confidence_interval]
        for name, each in timed.items()
    }
