"""Whatever edgeuq puts in a graph must have a CUDA kernel, or data would be copied to the CPU."""

import json
import re
from pathlib import Path

import onnx
import onnxruntime
import pytest

import edgeuq
from edgeuq.graph.passes.fp16 import _SAFE_IN_HALF
from edgeuq.pack import pack

RELEASED = Path(__file__).parent / "released/format-1"

# The CUDA provider's kernels that matter here, from ONNX Runtime's docs/OperatorKernels.md: the
# types of the data that each takes, and the version of the operator that opset 18 selects.
# ArgMax at 13 came in ONNX Runtime's pull request 22713, and only without select_last_index.
FLOATS, INTEGERS = "float16 float double", "int32 int64"
BY_TYPES = {
    "bool": "And-7 If-16 NonZero-13 Not-1 Or-7",
    "float16 float": "MultiHeadAttention-1",
    FLOATS: "ArgMax-13 AveragePool-11 BatchNormalization-15 Conv-11 Erf-13 Exp-13 Gelu-1 Gemm-13 "
    "GlobalAveragePool-1 GRU-14 IsNaN-13 LayerNormalization-17 Log-13 MatMul-13 MaxPool-12 Relu-14 "
    "Sigmoid-13 Softmax-13 Softplus-1 Sqrt-13 Sum-13 Tanh-13",
    f"{FLOATS} bool": "Pad-18",
    f"{FLOATS} int32": "ReduceMean-18",
    f"{FLOATS} int64 bool": "GatherND-13",
    f"float double {INTEGERS}": "Range-11",
    f"{FLOATS} {INTEGERS}": "Abs-13 Add-14 CumSum-14 Div-14 Greater-13 GreaterOrEqual-16 Less-13 "
    "LessOrEqual-16 Max-13 Min-13 Mul-14 ReduceMax-18 ReduceSum-13 Sub-14 TopK-11 Where-16",
    f"{FLOATS} {INTEGERS} bool": "Equal-13",
    f"{FLOATS} {INTEGERS} bool int8 uint8": "Cast-13 Concat-13 Expand-13 Flatten-13 Gather-13 "
    "GatherElements-13 Identity-16 Reshape-14 ScatterElements-18 Shape-15 Slice-13 Split-18 "
    "Squeeze-13 Transpose-13 Unsqueeze-13",
}
KERNELS = {
    (name, int(version), dtype)
    for types, kernels in BY_TYPES.items()
    for name, version in (kernel.split("-") for kernel in kernels.split())
    for dtype in types.split()
}


def kernels_needed(path):
    """Each node's operator, version and type of data, as ONNX Runtime resolves them."""
    model = onnx.load(path)
    graph, opset = model.graph, next(o.version for o in model.opset_import if not o.domain)
    nodes = [node for node in graph.node if node.op_type != "Constant"]  # loaded as weights
    data = [node.input[node.op_type == "Where"] for node in nodes]
    unseen = set(data) - {value.name for value in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(unseen))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    types = {each.name: each.type.removeprefix("tensor(")[:-1] for each in session.get_outputs()}
    assert not any(a.name == "select_last_index" and a.i for n in nodes for a in n.attribute)

    def version(node):
        return 1 if node.domain else onnx.defs.get_schema(node.op_type, opset).since_version

    return {(n.op_type, version(n), types[name]) for n, name in zip(nodes, data, strict=True)}


def operators(kernels, dtype=None):
    return {name for name, _, each in kernels if dtype in (None, each)}


def test_every_operator_that_a_rewrite_adds_has_a_kernel():
    """This reaches the branches that none of the graphs below takes."""
    # int8 has none, which is why an int8 bundle is refused on CUDA.
    sources = [p for p in Path(edgeuq.__file__).parent.rglob("*.py") if p.parent.name != "int8"]
    adds = re.compile(r'(?:build|\.op)\(\s*"(\w+)"')
    added = {op for path in sources for op in adds.findall(path.read_text())}
    added -= {"Imputer", "LabelEncoder"}  # before a pipeline's encoders, which have none either
    assert {"MultiHeadAttention", "Expand", "ArgMax"} <= added <= operators(KERNELS)
    assert operators(KERNELS, "float16") >= _SAFE_IN_HALF


def test_every_operator_of_an_exported_transformer_has_a_kernel(text_bundle, sampled_everywhere):
    paths = [path for each in (text_bundle, sampled_everywhere) for path in each.glob("*.onnx")]
    needed = set().union(*map(kernels_needed, paths))
    assert {"MultiHeadAttention", "Softmax"} <= operators(needed)
    assert needed - KERNELS == set()


@pytest.fixture
def packed(tmp_path):
    """The operators of a packed graph, all of which have kernels."""

    def check(bundle, **options):
        needed = kernels_needed(pack(tmp_path / "model.onnx", bundle, force=True, **options).path)
        assert needed - KERNELS == set()
        return operators(needed)

    return check


def stored_cases():
    """Every method and output kind, with novelty, lac and aps sets, intervals and deferral."""
    for line in (RELEASED / "expected.jsonl").read_text().splitlines():
        case = json.loads(line)
        if not case["load"] and "int8" not in case["bundle"]:  # If hides its nodes from this
            name = "-".join([case["bundle"].partition(".")[0], *map(str, case["score"].values())])
            yield pytest.param(case["bundle"], case["score"], id=name)


@pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
@pytest.mark.parametrize(("bundle", "options"), list(stored_cases()))
def test_every_operator_of_a_packed_graph_has_a_kernel(packed, bundle, options):
    used = packed(RELEASED / bundle, **options)
    assert ("ScatterElements" in used) == ("keep_top" in options)  # the one case with aps sets


@pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
def test_so_does_every_operator_that_unpacks_masks_over_tokens(packed, sampled_everywhere):
    heads = json.loads((sampled_everywhere / "manifest.json").read_text())["heads"]
    assert any("tokens" in noise["shape"] for noise in heads["mc"]["graphs"][0]["noise"])
    assert "MultiHeadAttention" not in packed(sampled_everywhere, method="mc", k=3)
