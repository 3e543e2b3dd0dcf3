"""Handing packed files to onnxruntime-web, and comparing what it gives with Python's scores."""

from pathlib import Path

import numpy as np

from edgeuq.uncertainty.limits import REASONS
from tests.pack.reader import number_feed, read_settings, text_feed

WEB = Path(__file__).parents[2] / "export/web"
TOLERANCE = 1e-4


def tensors(path, rows):
    settings = read_settings(path)
    is_text = settings["preprocess"]["kind"] == "text"
    feed = text_feed(path.parent, settings, rows) if is_text else number_feed(settings, rows)
    return [
        {"name": name, "dtype": a.dtype.name, "data": a.ravel().tolist(), "shape": a.shape}
        for name, a in feed.items()
    ]


def assert_same_outputs(found, scores, names=None):
    """A reduced precision gives `names`, since another processor rounds it differently."""
    for name in names or scores.fields():
        expected = getattr(scores, name).ravel()
        if name == "defer_reason":
            expected = [REASONS.index(reason) for reason in expected]
        elif expected.dtype.kind == "U":
            expected = [scores.labels.index(label) for label in expected]
        tolerance = 0.02 if names else TOLERANCE
        np.testing.assert_allclose(found[name], expected, 0, tolerance, err_msg=name)
