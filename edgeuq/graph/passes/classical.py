"""The operators in which scikit-learn's, XGBoost's and LightGBM's converters write a model."""

import numpy as np
import onnx_ir as ir

from edgeuq.graph.edit import Builder, constant_of, operand, producer, take_over

_NAME_LISTS = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")
_ARRANGING = ("Cast", "Identity", "Reshape", "Concat")


def class_names(graph: ir.Graph) -> tuple[str, ...]:
    """In the order of the scores. Empty unless an output is made from a list of classes."""
    for value in graph.outputs:
        node = value.producer()
        while node is not None and node.op_type in ("Cast", "Identity", "Reshape"):
            node = operand(node, 0).producer()
        if node is None:
            continue
        names = constant_of(node.inputs[0]) if node.op_type == "ArrayFeatureExtractor" else None
        lists = [node.attributes[key].value for key in _NAME_LISTS if key in node.attributes]
        if lists or names is not None:
            found = lists[0] if lists else np.ravel(names if names is not None else ()).tolist()
            return tuple(each.decode() if isinstance(each, bytes) else str(each) for each in found)
    return ()


def is_regressor(model: ir.Model) -> bool:
    graph = model.graph
    last = next((node for node in reversed(graph) if node.op_type not in _ARRANGING), None)
    if len(graph.outputs) > 1 or last is None:  # a classifier also gives its label
        return False
    is_plain = last.attributes.get_string("post_transform", "NONE") == "NONE"
    return is_plain and (last.op_type.endswith("Regressor") or model.producer_name == "skl2onnx")


def join_label_scores(graph: ir.Graph) -> None:
    """For a classifier of several labels: its second output becomes [rows, labels].

    It may be that already, a list of [rows, 2], or a forest's [labels, rows, 2].
    """
    build, scores = Builder(graph), graph.outputs[1]
    while (node := producer(scores)).op_type in ("Identity", "ZipMap"):
        scores = operand(node, 0)
    if node.op_type == "SequenceConstruct":
        seconds = (build("Slice", each, [1], [2], [1]) for each in node.inputs)
        scores = build("Concat", *seconds, axis=1)
    elif any(each.op_type == "Transpose" for each in scores.consumers()):
        scores = build("Transpose", build("Gather", scores, 1, axis=2), perm=[1, 0])
    else:
        return
    scores.name, scores.type = "label_scores", ir.TensorType(ir.DataType.FLOAT)
    graph.outputs[1] = scores


def unzip_scores(graph: ir.Graph) -> None:
    """A ZipMap makes a dictionary of each row's scores. They become a tensor again."""
    for node in graph:
        if node.op_type == "ZipMap":
            node.domain, node.op_type, node.version = "", "Identity", None
            node.attributes.clear()
            node.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)


def expose_linear_layers(graph: ir.Graph) -> None:
    """As a product and a softmax, a linear model has logits, and a last layer to fit heads on."""
    build = Builder(graph)
    for node in list(graph):
        if node.op_type not in ("LinearClassifier", "LinearRegressor"):
            continue
        ending = node.attributes.get_string("post_transform", "NONE")
        bias = np.array(node.attributes.get_floats("intercepts", ()), np.float32)
        if not len(bias):
            continue
        weight = np.array(node.attributes.get_floats("coefficients", ()), np.float32)
        weight = weight.reshape(len(bias), -1)
        if ending == "LOGISTIC" and len(bias) == 2 and not (weight.sum(0).any() or bias.sum()):
            ending, weight, bias = "SOFTMAX", weight * np.float32(0.5), bias * np.float32(0.5)
        if ending != ("SOFTMAX" if node.op_type == "LinearClassifier" else "NONE"):
            continue
        build.before = node
        rows = build("Cast", node.inputs[0], to=int(ir.DataType.FLOAT))
        scores = build("Add", build("MatMul", rows, np.ascontiguousarray(weight.T)), bias)
        if ending == "SOFTMAX":
            scores = build("Softmax", scores, axis=1)
        take_over(node.outputs[-1], scores)
        for user in scores.consumers():
            if user.op_type == "Normalizer" and user.attributes.get_string("norm") == "L1":
                take_over(user.outputs[0], scores)  # they sum to 1 already
