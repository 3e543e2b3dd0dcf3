"""Tiny graphs, written by hand and run by ONNX Runtime."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from edgeuq.graph.edit import IR_VERSION, OPSET, Builder
from edgeuq.graph.shapes import Probe, probe_shapes
from edgeuq.graph.sites import SCOPE, Mark, set_mark

WIDTH = 8
PROBED = [(2, 5), (3, 5), (2, 7)]  # rows and tokens
UNSEEN = (4, 6)


class Tiny:
    """A model under construction. Calling it adds a node; `x` is its input."""

    def __init__(self, *shape):
        self.x = ir.val("x", ir.DataType.FLOAT, shape or ("batch", "tokens", WIDTH))
        self.graph = ir.Graph([self.x], [], nodes=[], opset_imports={"": OPSET}, name="tiny")
        self.model = ir.Model(self.graph, ir_version=IR_VERSION)
        self.scope = ""
        self._build = Builder(self.graph)
        self._rng = np.random.default_rng(0)

    def __call__(self, op_type, *inputs, **attributes):
        inputs = (np.float32(each) if isinstance(each, float) else each for each in inputs)
        value = self._build(op_type, *inputs, **attributes)
        value.producer().metadata_props[SCOPE] = self.scope
        return value

    def integers(self, name):
        """Another input, of [batch, tokens]. One named `mask` pads the ends of rows."""
        self.graph.inputs.append(ir.val(name, ir.DataType.INT64, ["batch", "tokens"]))
        return self.graph.inputs[-1]

    def weights(self, *shape):
        return (self._rng.normal(size=shape) / np.sqrt(shape[0])).astype(np.float32)

    def dense(self, value, inputs=WIDTH, outputs=WIDTH):
        return self("MatMul", value, self.weights(inputs, outputs))

    def site(self, value, name="drop", **mark):
        dropped = self("Identity", value)
        set_mark(dropped.producer(), Mark(name, 0.25, **mark))
        return dropped

    def gelu(self, value):
        """In the order that PyTorch's exporter writes."""
        erf = self("Erf", self("Div", value, 2**0.5))
        return self("Mul", value, self("Mul", 0.5, self("Add", erf, 1.0)))

    def block(self, value, scope):
        self.scope = f"{scope}.up"
        hidden = self("Relu", self.dense(value))
        self.scope = f"{scope}.down"
        result = self("Add", value, self.dense(hidden))
        self.scope = ""
        return result

    def finish(self, *outputs):
        """The shapes of the model that ends in these outputs."""
        self.graph.outputs.extend(outputs)
        return self.probe()

    def probe(self):
        probes = [Probe(rows, tokens, self.feed(rows, tokens)) for rows, tokens in PROBED]
        return probe_shapes(self.model, probes, Path(tempfile.gettempdir()))

    def feed(self, rows=UNSEEN[0], tokens=UNSEEN[1]):
        rng, sizes, feed = np.random.default_rng(rows), {"batch": rows, "tokens": tokens}, {}
        for value in self.graph.inputs:
            shape = [size if isinstance(size, int) else sizes[size.value] for size in value.shape]
            if value.name == "mask":
                feed["mask"] = (np.arange(tokens) < tokens - np.arange(rows)[:, None]).astype("i8")
            elif value.dtype == ir.DataType.INT64:
                feed[value.name] = rng.integers(32, size=shape)
            else:
                feed[value.name] = rng.normal(size=shape).astype(np.float32)
        return feed

    def run(self, feed=None):
        """The first output, by default at sizes that no probe had."""
        return next(iter(run(self.model, feed or self.feed()).values()))

    @property
    def operators(self):
        return operators(self.model)


def run(model, feed):
    """Unoptimised, so that what is compared is the graph as the pass left it."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    results = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
    return dict(zip((each.name for each in session.get_outputs()), results, strict=True))


def operators(model):
    return Counter(node.op_type for node in model.graph)


def assert_close(found, expected, tolerance=1e-5):
    assert found.shape == expected.shape and np.isfinite(found).all()
    np.testing.assert_allclose(found, expected, tolerance, tolerance)
