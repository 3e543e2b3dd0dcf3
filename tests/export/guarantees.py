"""Guarantees 1 to 3, checked against plain PyTorch with none of the exporter's own hooks."""

from collections import Counter

import numpy as np
import torch

import edgeuq
from edgeuq.bundle import open_bundle
from edgeuq.uncertainty.samplers import SAMPLERS, Sampling

K, SEED = 3, 5


def check_guarantees(bundle, module, rows, logits_of):
    """`logits_of(row)` runs `module` on one row, the way its own user would."""
    model = edgeuq.load(bundle, device="cpu")
    with torch.no_grad():
        expected = np.stack([logits_of(row).numpy().ravel() for row in rows])
    assert np.ptp(expected, axis=0).max() > 1e-3, "rows that score alike prove nothing"
    np.testing.assert_allclose(model.score(rows).samples[:, 0], expected, atol=1e-4)
    for method in model.methods:
        check_rows_are_independent(bundle, rows, method)
    if "mc" in model.methods:
        samples = model.score(rows, method="mc", k=K, seed=SEED).samples
        assert np.ptp(samples, axis=1).max() > 1e-3
        np.testing.assert_allclose(samples, with_masks(bundle, module, rows, logits_of), atol=1e-4)


def check_rows_are_independent(bundle, rows, method, tolerance=1e-5):
    options = {"method": method, "k": K, "seed": SEED}
    together = edgeuq.load(bundle, device="cpu", threads=2).score(rows, **options).probabilities
    cramped = edgeuq.load(bundle, device="cpu", threads=1, max_batch_tokens=1)
    alone = [cramped.score(rows[i : i + 1], **options).probabilities[0] for i in range(len(rows))]
    np.testing.assert_allclose(together, alone, atol=tolerance)


def with_masks(bundle, module, rows, logits_of):
    """[rows, K, outputs], with the bundle's masks put on the dropout modules by forward hooks."""
    sampling = Sampling("mc", K, SEED)
    noises = open_bundle(bundle).manifest.heads["mc"].graphs[0].noise
    masks = {n.key: list(SAMPLERS["dropout"].draws(n, n.sizes(256), sampling))[1:] for n in noises}
    calls, used, draw = Counter(), set(), 0

    def hook_for(path):
        def hook(_, inputs, output):
            calls[path] += 1
            name = path if calls[path] == 1 else f"{path}#{calls[path]}"
            if name not in masks:
                return None
            used.add(name)
            return output * torch.tensor(masks[name][draw][tuple(map(slice, output.shape[1:]))])

        return hook

    handles = [each.register_forward_hook(hook_for(path)) for path, each in module.named_modules()]
    results = []
    with torch.no_grad():
        for row in rows:
            for draw in range(K):  # noqa: B007 (the hooks read it)
                calls.clear()
                results.append(logits_of(row).numpy().ravel())
    for handle in handles:
        handle.remove()
    assert used == set(masks)
    return np.reshape(results, (len(rows), K, -1))
