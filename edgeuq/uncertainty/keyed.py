"""Random numbers that are a pure function of a key.

The hash is SplitMix64's (Steele, Lea and Flood 2014), in integer arithmetic, so a seed gives
the same draws on every machine and with every NumPy release.
"""

import hashlib

import numpy as np

from edgeuq.arrays import Array

_GOLDEN = 0x9E3779B97F4A7C15


def unit_keys(seed: int, name: str, shape: tuple[int, ...]) -> Array:
    """One uint64 for each index in `shape`. An index's key does not depend on the shape."""
    digest = hashlib.sha256(f"{seed}:{name}".encode()).digest()
    keys = np.frombuffer(digest[:8], dtype="<u8").astype(np.uint64)
    for size in shape:
        keys = _mix(keys[..., None] + np.arange(1, size + 1, dtype=np.uint64) * np.uint64(_GOLDEN))
    return keys.reshape(shape or (1,))


def uniform(keys: Array, step: int) -> Array:
    """Each key's `step`-th draw from [0, 1)."""
    bits = _mix(keys + np.uint64((step + 1) * _GOLDEN % 2**64))
    bits >>= np.uint64(11)
    return bits.view(np.int64) * 2.0**-53


def shuffled(count: int, name: str) -> Array:
    """The positions up to `count`, in a random order that the name fixes."""
    return np.argsort(unit_keys(0, name, (count,)))


def _mix(bits: Array) -> Array:
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits
