"""An exit's head as ONNX: the part that decides joins its stage, and the last layer samples."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.draws import SAMPLES
from edgeuq.graph.edit import IR_VERSION, OPSET, Builder, producer
from edgeuq.graph.shapes import Shapes

DROPOUT_RATE = 0.1  # of the pooled features, in training and for mc
MASK = "mask.0"
_FLOAT = ir.DataType.FLOAT
_IGNORED = np.float32(1e9)  # taken from the attention scores of padding


@dataclass(frozen=True, eq=False)
class Recurrence:
    """A projection to a few units, and a GRU that reads those in both directions."""

    projection: Array  # [units, inputs]
    projection_bias: Array
    # As ONNX's GRU takes them: for each direction, the update, reset and candidate gates.
    from_inputs: Array  # [2, 3 * state, inputs]
    from_state: Array  # [2, 3 * state, state]
    biases: Array  # [2, 6 * state]


@dataclass(frozen=True, eq=False)
class ExitWeights:
    """Each of a few pools attends over the positions, and averages a few features of each."""

    scores: Array  # [units, pools]
    features: Array  # [units, pools * features a pool]
    feature_bias: Array
    logits: Array  # [pools * features a pool, classes]
    logit_bias: Array
    recurrence: Recurrence | None = None  # comes first, where the positions know no context yet

    @property
    def work_per_position(self) -> int:
        first = self.recurrence
        layers = (first.projection, first.from_inputs, first.from_state) if first else ()
        return sum(each.size for each in (*layers, self.scores, self.features))


def by_position(build: Builder, value: ir.Value, shapes: Shapes) -> ir.Value:
    """A block's output as float32 [batch, positions, units]."""
    axes = shapes.axes(value)
    batch = axes.index("batch")
    rest = [axis for axis in range(len(axes)) if axis != batch]
    channels_first = len(rest) > 2 or not isinstance(axes[rest[-1]], int)
    units = rest[0] if channels_first else rest[-1]
    order = [batch, *(axis for axis in rest if axis != units), units]
    if shapes.dtype(value) != _FLOAT:
        value = build("Cast", value, to=int(_FLOAT))
    if order != sorted(order):
        value = build("Transpose", value, perm=order)
    return value if len(axes) == 3 else build("Reshape", value, [0, -1, axes[units]])


def add_mean(build: Builder, positions: ir.Value, attention_mask: ir.Value | None) -> ir.Value:
    """[batch, units]: the mean over the positions that are not padding."""
    if attention_mask is None:
        return build("ReduceMean", positions, [1], keepdims=0)
    present = build("Cast", attention_mask, to=int(_FLOAT))
    shares = build("Div", present, build("ReduceSum", present, [1]))
    return build("Squeeze", build("MatMul", build("Unsqueeze", shares, [1]), positions), [1])


def _add_recurrence(
    build: Builder, positions: ir.Value, attention_mask: ir.Value | None, weights: Recurrence
) -> ir.Value:
    projected = build(
        "Add", build("MatMul", positions, weights.projection), weights.projection_bias
    )
    lengths = None
    if attention_mask is not None:  # so that the backward pass starts at the text's own end
        present = build("Cast", attention_mask, to=int(ir.DataType.INT32))
        lengths = build("ReduceSum", present, [1], keepdims=0)
    states = build(
        "GRU",
        build("Transpose", projected, perm=[1, 0, 2]),
        weights.from_inputs,
        weights.from_state,
        weights.biases,
        lengths,
        direction="bidirectional",
        hidden_size=weights.from_state.shape[2],
        linear_before_reset=1,  # as PyTorch's is
    )
    return build("Reshape", build("Transpose", states, perm=[2, 0, 1, 3]), [0, 0, -1])


def add_decision(
    build: Builder, positions: ir.Value, attention_mask: ir.Value | None, weights: ExitWeights
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The pooled features, their logits with dropout off, and how far the top logit leads."""
    pools, width = weights.scores.shape[1], len(weights.feature_bias)
    if weights.recurrence:
        positions = _add_recurrence(build, positions, attention_mask, weights.recurrence)
    scores = build("MatMul", positions, weights.scores)
    if attention_mask is not None:
        present = build("Unsqueeze", build("Cast", attention_mask, to=int(_FLOAT)), [2])
        scores = build("Add", scores, build("Mul", build("Sub", present, np.float32(1)), _IGNORED))
    attention = build("Unsqueeze", build("Softmax", scores, axis=1), [3])
    features = build("Add", build("MatMul", positions, weights.features), weights.feature_bias)
    features = build("Reshape", build("Relu", features), [0, 0, pools, width // pools])
    pooled = build("ReduceSum", build("Mul", features, attention), [1], keepdims=0)
    pooled = build("Reshape", pooled, [0, width])
    logits = build("Gemm", pooled, weights.logits, weights.logit_bias)
    best = build("TopK", logits, [2])
    top_two = producer(best)
    top_two.resize_outputs(2)
    top_two.outputs[1].name = f"{best.name}.classes"
    return pooled, logits, build("MatMul", best, np.array([1, -1], np.float32))


def sampling_head(features: str, weights: ExitWeights, scale: float) -> ir.Model:
    """From pooled features, and a mask for each draw, to [batch, draws, classes]."""
    width, classes = weights.logits.shape
    inputs = [ir.val(features, _FLOAT, ["batch", width]), ir.val(MASK, _FLOAT, ["draws", width])]
    graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": OPSET}, name="exit")
    build = Builder(graph)
    dropped = build("Mul", build("Unsqueeze", inputs[0], [1]), inputs[1])
    products = build("MatMul", dropped, scale * weights.logits)
    samples = build("Add", products, scale * weights.logit_bias)
    offer(graph, samples, SAMPLES, ["batch", "draws", classes])
    return ir.Model(graph, ir_version=IR_VERSION)


def offer(graph: ir.Graph, value: ir.Value, name: str, shape: list[int | str | None]) -> None:
    value.name, value.dtype, value.shape = name, _FLOAT, ir.Shape(shape)
    graph.outputs.append(value)
