"""ONNX sources written as text. They export in a fraction of the time that a trace takes."""

import numpy as np
import onnx
import onnxruntime

import edgeuq


def save_graph(path, text, **weights):
    """A weight given as a shape is drawn at random."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')
    rng = np.random.default_rng(0)
    for name, given in weights.items():
        if isinstance(given, tuple):
            given = (rng.normal(size=given) / np.sqrt(given[0])).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(given), name))
    onnx.save(model, path)
    return path


def run_graph(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))[0]


def exported(source, folder, **options):
    """The result of the export, and its bundle opened."""
    from tests.models import quiet_export  # which imports torch, as `save_graph` need not

    result = quiet_export(source, folder / "m.edgeuq", force=True, **options)
    return result, edgeuq.load(result.path, device="cpu")


def logits(model, rows):
    return model.score(rows).samples[:, 0]


def flat_classifier(path, shape, element="float"):
    """Every number of a row has a weight of its own, so any that is misplaced shows."""
    text = f"""g ({element}[n, {", ".join(map(str, shape))}] x) => (float[n, 3] y) {{
        wide = Cast<to = 1>(x)  flat = Flatten(wide)  y = MatMul(flat, w) }}"""
    return save_graph(path, text, w=(int(np.prod(shape)), 3))


def text_classifier(path, words, length="t"):
    """It reads the order of the tokens, and their segments."""
    text = f"""g (int64[n, {length}] input_ids, int64[n, {length}] token_type_ids)
        => (float[n, 3] y) {{
        a = Gather(table, input_ids)  b = Gather(segments, token_type_ids)  both = Mul(a, b)
        sums = CumSum(both, one)  bent = Tanh(sums)  mean = ReduceMean<keepdims = 0>(bent, axes)
        y = MatMul(mean, w) }}"""
    table = np.random.default_rng(1).normal(size=(words, 8)).astype(np.float32)
    return save_graph(path, text, table=table, segments=(2, 8), w=(8, 3), one=1, axes=[1])
