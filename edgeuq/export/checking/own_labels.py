"""A classifier in ONNX that gives a label of its own, beside scores that may contradict it."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError
from edgeuq.export.planning.assumptions import Assumption


def check_own_labels(
    graph: ir.Graph, classes: Sequence[str], scores: Array, labels: Array | None
) -> list[Assumption]:
    """Refuses scores that are neither probabilities nor highest for the graph's own label."""
    scores = scores.reshape(len(scores), -1)
    if scores.shape[1] > 1 and scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=1e-3):
        return []
    # Its scores are for pairs of classes, and its label is a vote: a few rows may agree by luck.
    agrees = not any(node.op_type == "SVMClassifier" for node in graph)
    if labels is not None and labels.size == len(scores):
        best = scores.argmax(axis=1) if scores.shape[1] > 1 else (scores[:, 0] > 0).astype(int)
        named = [classes[index] if index < len(classes) else None for index in best]
        agrees &= named == list(map(str, labels.ravel().tolist()))
    if not agrees:
        raise EdgeuqError(
            "The model's scores are not probabilities, and the highest need not be its own label. "
            "Fit it inside scikit-learn's CalibratedClassifierCV, and convert that."
        )
    what = "the scores are not probabilities, and are read as logits"
    return [Assumption(what, "--output-kind")]
