"""Recurrent layers that stop at each row's own length, which OpenVINO's kernels do not read."""

from typing import Any

import numpy as np
from openvino import Type
from openvino import opset13 as ops
from openvino.opset5 import rnn_sequence

# How each is made, and how many of its inputs are states. The lengths come next.
_LAYERS = {
    "GRUSequence": (ops.gru_sequence, 1),
    "LSTMSequence": (ops.lstm_sequence, 2),
    "RNNSequence": (rnn_sequence, 1),
}


def mind_lengths(model: Any) -> None:
    """Each direction runs forward, so that the padding comes last, and is then silenced.

    An LSTM's last cell state cannot be had in this way. The self-check refuses a model that
    reads it.
    """
    for node in model.get_ops():
        make, states = _LAYERS.get(node.get_type_name(), (None, 0))
        if make is None:
            continue
        source, *given = node.input_values()
        lengths, settings = given[states], node.get_attributes()
        if lengths.get_node().get_type_name() == "Broadcast":  # none were given
            continue
        direction = settings.pop("direction")
        last = ops.unsqueeze(ops.subtract(ops.convert(lengths, Type.i64), np.int64(1)), 1)
        steps = ops.range(
            np.int64(0), ops.gather(ops.shape_of(source), 1, 0), np.int64(1), Type.i64
        )
        is_real = ops.unsqueeze(ops.less_equal(steps, last), [1, 3])
        outputs, finals = [], []
        for at, way in enumerate(
            ("forward", "reverse") if direction == "bidirectional" else [direction]
        ):
            own = ops.reverse_sequence(source, lengths, 0, 1) if way == "reverse" else source
            first = (ops.gather(each, [at], 1) for each in given[:states])
            weights = (ops.gather(each, [at], 0) for each in given[states + 1 :])
            found = make(own, *first, lengths, *weights, direction="forward", **settings).output(0)
            finals.append(ops.gather(ops.squeeze(found, 1), last, 1, batch_dims=1))
            found = ops.reverse_sequence(found, lengths, 0, 2) if way == "reverse" else found
            outputs.append(ops.select(is_real, found, np.float32(0)))
        for position, parts in enumerate((outputs, finals)):
            node.output(position).replace(ops.concat(parts, 1).output(0))
