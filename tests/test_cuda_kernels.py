"""Whatever edgeuq puts in a graph must have a CUDA kernel, or data would be copied to the CPU."""

import re
from pathlib import Path

import onnx

import edgeuq
from edgeuq.graph.fp16 import _SAFE_IN_HALF

# Those of the CUDA provider's kernels at opset 18 that matter here, from ONNX Runtime's
# docs/OperatorKernels.md and cuda_contrib_kernels.cc. The first set takes float16 and float32.
WITH_HALF = set(
    "Abs Add AveragePool BatchNormalization Cast Concat Conv Div Erf Exp Expand Flatten Gather "
    "GatherElements GatherND Gelu Gemm GlobalAveragePool GreaterOrEqual Identity "
    "LayerNormalization Log MatMul Max MaxPool Mul MultiHeadAttention ReduceMax ReduceMean "
    "ReduceSum Relu Reshape Shape Sigmoid Slice Softmax Softplus Split Sqrt Squeeze Sub Tanh TopK "
    "Transpose Unsqueeze Where".split()
)
KERNELS = WITH_HALF | {"And", "Range"}


def test_every_operator_that_a_rewrite_adds_has_a_kernel():
    # int8 has none, which is why an int8 bundle is refused on CUDA.
    sources = [p for p in Path(edgeuq.__file__).parent.rglob("*.py") if p.name != "int8.py"]
    added = {op for p in sources for op in re.findall(r'build\(\s*"(\w+)"', p.read_text())}
    assert {"MultiHeadAttention", "Expand"} <= added <= KERNELS
    assert _SAFE_IN_HALF <= WITH_HALF


def test_every_operator_of_an_exported_transformer_has_a_kernel(text_bundle, sampled_everywhere):
    graphs = [
        onnx.load(p).graph for b in (text_bundle, sampled_everywhere) for p in b.glob("*.onnx")
    ]
    used = {node.op_type for graph in graphs for node in graph.node}
    assert {"MultiHeadAttention", "Softmax"} <= used <= KERNELS
