"""A fault detector whose true probabilities are known."""

import numpy as np

from tests.export.by_hand import save_graph

SHIFT = np.array([2.0, 1.5, 0, 0], np.float32)


def readings(count, seed, faulty=0.1):
    rng = np.random.default_rng(seed)
    truth = (rng.random(count) < faulty).astype(int)
    return (rng.standard_normal((count, 4)) + truth[:, None] * SHIFT).astype(np.float32), truth


def detector(path):
    """Its logit is the log of the likelihood ratio, which is right for classes of equal size."""
    text = """g (float[n, 4] x) => (float[n, 2] y) {
        wide = MatMul(x, sides)  bent = Relu(wide)  kept = Dropout(bent, rate)
        y = Gemm(kept, last, bias) }"""
    sides = np.tile(np.hstack([np.eye(4), -np.eye(4)]), 4).astype(np.float32)
    last = (sides.T @ np.outer(SHIFT, [0, 1]) / 4).astype(np.float32)
    bias = np.array([0, -SHIFT @ SHIFT / 2], np.float32)
    return save_graph(path, text, sides=sides, rate=np.float32(0.1), last=last, bias=bias)
