"""A tiny model of windows, and recordings for it."""

import numpy as np
import pandas

from tests.export.by_hand import save_graph
from tests.models import quiet_export

CHANNELS, LENGTH = ["flow", "heat"], 8


def pump_bundle(folder):
    """A fault raises the heat. Each sample has another weight, so that their order shows."""
    weights = np.zeros((LENGTH, 2, 2), np.float32)
    weights[:, 1, 1], weights[:, 0, 0] = np.linspace(0.2, 0.8, LENGTH), 0.05
    source = save_graph(
        folder / "pump.onnx",
        "g (float[n, 8, 2] x) => (float[n, 2] y) { flat = Flatten(x)  y = Gemm(flat, w, b) }",
        w=weights.reshape(-1, 2),
        b=np.array([2.5, 0], np.float32),
    )
    settings = {"labels": ["ok", "fault"], "preprocess": {"features": CHANNELS}}
    return quiet_export(source, folder / "pump.edgeuq", **settings).path


def recording(seed, count=400):
    is_fault = (np.arange(count) >= 200) & (np.arange(count) < 300)
    flow, heat = np.random.default_rng(seed).normal(size=(2, count))
    return pandas.DataFrame(
        {
            "datetime": pandas.date_range("2026-03-09 10:00", periods=count, freq="s"),
            "heat": (heat + 1.3 * is_fault).round(3),
            "flow": flow.round(3),
            "label": np.where(is_fault, "fault", "ok"),
        }
    )
