"""Each tool at its best, and as it is used by default. A contender maps rows to probabilities.

This file runs in two environments, so each contender imports what it needs.
"""

import numpy as np

MAX_TOKENS = 512
K = 20
PIXEL_MEAN = 255 * np.float32([0.485, 0.456, 0.406])[:, None, None]
PIXEL_STD = 255 * np.float32([0.229, 0.224, 0.225])[:, None, None]


def softmax(logits):
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def edgeuq_mc(path, threads, k=K, early_exit=False, device="cpu"):
    import edgeuq

    model = edgeuq.load(path, device=device, threads=threads, early_exit=early_exit)

    def predict(rows):
        scores = model.score(rows, method="mc" if k else "softmax", k=k or 1)
        return scores.prediction, scores.uncertainty, scores.probabilities

    return lambda rows: predict(rows)[-1]


def edgeuq_built(path, threads):
    """With no option, and all that a result holds."""
    import edgeuq

    model = edgeuq.load(path, threads=threads)

    def predict(rows):
        scores = model.score(rows)
        return scores.prediction, scores.defer, scores.novelty, scores.probabilities

    return lambda rows: predict(rows)[-1]


def edgeuq_uncertainty(path, threads):
    import edgeuq

    model = edgeuq.load(path, device="cpu", threads=threads)
    return lambda rows: model.score(rows, method="mc").uncertainty


def edgeuq_decision(path, threads):
    import edgeuq

    model = edgeuq.load(path, device="cpu", threads=threads)

    def predict(rows):
        scores = model.score(rows)
        return scores.prediction, scores.defer

    return lambda rows: predict(rows)[-1]


def onnxruntime_call(path, threads):
    """Logits, without even a softmax."""
    session = _session(path, threads)
    return lambda rows: session.run(None, {"x": rows})[0]


def edgeuq_bare_calls(path, threads):
    """A call of the encoder and one of the head, with nothing around them."""
    import json
    from pathlib import Path

    (head,) = json.loads(Path(path, "manifest.json").read_text())["heads"]["mc"]["graphs"]
    encoder, sampler = (_session(f"{path}/{name}.onnx", 1) for name in ("encoder", "head"))
    (noise,), (feature,), name = head["noise"], head["inputs"], encoder.get_inputs()[0].name
    mask = np.ones((K + 1, *noise["shape"]), np.float32)

    def predict(rows):
        features = encoder.run([feature], {name: rows})[0]
        return sampler.run(["samples"], {feature: features, noise["input"]: mask})[0]

    return predict


def optimum_default(path, threads):
    """As Optimum's documentation shows it: its own classes, and batches of 32 in file order."""
    from optimum.onnxruntime import ORTModelForSequenceClassification
    from transformers import AutoTokenizer

    model = ORTModelForSequenceClassification.from_pretrained(
        path, session_options=_session_options(threads)
    )
    tokenizer = AutoTokenizer.from_pretrained(path)

    def logits(texts):
        return model(**tokenizer(texts, padding=True, truncation=True, return_tensors="np")).logits

    return lambda texts: softmax(
        np.concatenate([logits(texts[i : i + 32]) for i in range(0, len(texts), 32)])
    )


def optimum_tuned(path, threads, batch_tokens=512):
    """Optimum's graph in a bare session, which sheds the cost of its Python classes."""
    from pathlib import Path

    session = _session(str(next(Path(path).glob("*.onnx"))), threads)
    takes_segments = any(each.name == "token_type_ids" for each in session.get_inputs())

    def run(feed):
        segments = {"token_type_ids": np.zeros_like(feed["input_ids"])} if takes_segments else {}
        return session.run(None, feed | segments)[0]

    return _sorted(path, batch_tokens, lambda feeds: list(map(run, feeds)))


def openvino(path, threads, batch_tokens=512, **settings):
    return _sorted(path, batch_tokens, _openvino_runner(f"{path}/model.xml", threads, **settings))


def pytorch(path, threads, batch_tokens=512, copies=0):
    """With `copies`, MC dropout as it is usually done: that many copies of a row in one batch."""
    import torch
    from transformers import AutoModelForSequenceClassification

    torch.set_num_threads(threads)
    model = AutoModelForSequenceClassification.from_pretrained(path).train(copies > 0)

    @torch.inference_mode()
    def run(feed):
        rows = len(feed["input_ids"])
        tensors = {n: torch.tensor(a).repeat_interleave(copies or 1, 0) for n, a in feed.items()}
        return (
            model(**tensors).logits.softmax(1).reshape(rows, copies or 1, -1).mean(1).log().numpy()
        )

    return _sorted(path, batch_tokens, lambda feeds: list(map(run, feeds)))


def onnxruntime_pictures(path, threads, batch_rows=1):
    session = _session(path, threads)

    def logits(photos):
        return session.run(None, {"pixel_values": pixels(photos)})[0]

    return lambda photos: softmax(_in_blocks(logits, photos, batch_rows))


def openvino_pictures(path, threads, **settings):
    run = _openvino_runner(path, threads, **settings)
    return lambda photos: softmax(np.concatenate(run(pixels([each]) for each in photos)))


def pixels(photos):
    """What ResNet-50's processor in Transformers gives, without the cost of its classes."""
    from PIL import Image

    batch = []
    for photo in photos:
        image = Image.open(photo).convert("RGB")
        width, height = (int(256 * side / min(image.size)) for side in image.size)
        left, top = (width - 224) // 2, (height - 224) // 2
        image = image.resize((width, height), Image.Resampling.BICUBIC)
        batch.append(np.asarray(image)[top : top + 224, left : left + 224].transpose(2, 0, 1))
    return (np.array(batch, np.float32, order="C") - PIXEL_MEAN) / PIXEL_STD


def onnxruntime_numbers(path, threads):
    session = _session(path, threads)
    name = session.get_inputs()[0].name
    return lambda rows: softmax(_in_blocks(lambda x: session.run(None, {name: x})[0], rows))


def openvino_numbers(path, threads):
    run = _openvino_runner(path, threads)
    return lambda rows: softmax(_in_blocks(lambda block: run([block])[0], rows))


def pytorch_numbers(path, threads):
    import torch

    torch.set_num_threads(threads)
    model = torch.load(path, weights_only=False).train()  # written by this benchmark

    @torch.inference_mode()
    def run(rows):
        return model(torch.tensor(rows)[:, None].expand(-1, K, -1)).softmax(2).mean(1).numpy()

    return lambda rows: _in_blocks(run, rows, 256)


def _in_blocks(run, rows, size=4096):
    if len(rows) <= size:
        return run(rows)
    return np.concatenate([run(rows[i : i + size]) for i in range(0, len(rows), size)])


def _sorted(path, batch_tokens, run):
    """Tokenise, sort by length, fill batches up to a number of tokens, and restore the order."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{path}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS)

    def predict(texts):
        encoded = tokenizer.encode_batch_fast(texts) if texts[1:] else [tokenizer.encode(texts[0])]
        ids = [each.ids for each in encoded]
        order = sorted(range(len(ids)), key=lambda row: -len(ids[row]))
        feeds, start = [], 0
        while start < len(order):
            width = len(ids[order[start]])
            rows = [ids[row] for row in order[start : start + max(1, batch_tokens // width)]]
            padded = np.array([row + [0] * (width - len(row)) for row in rows])
            feeds.append({"input_ids": padded, "attention_mask": (padded != 0).astype(np.int64)})
            start += len(rows)
        return softmax(np.concatenate(run(feeds))[np.argsort(order)])

    return predict


def _openvino_runner(path, threads, streams=False, precision=None):
    """With `streams`, each core works on a batch of its own. Without a `precision`, OpenVINO
    takes bf16 where the processor has it."""
    import sys

    sys.modules["openvino_telemetry"] = None
    import openvino as ov

    settings = {"INFERENCE_NUM_THREADS": threads}
    settings |= {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": threads} if streams else {}
    settings |= {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    compiled = ov.compile_model(path, "CPU", settings)
    request, queue, results = compiled.create_infer_request(), ov.AsyncInferQueue(compiled), {}
    queue.set_callback(lambda done, i: results.update({i: done.get_output_tensor().data.copy()}))

    def run(feeds):
        if not streams:
            return [request.infer(feed, share_inputs=True)[0] for feed in feeds]
        results.clear()
        for index, feed in enumerate(feeds):
            queue.start_async(feed, index)
        queue.wait_all()
        return [results[index] for index in range(len(results))]

    return run


def _session_options(threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return options


def _session(path, threads):
    import onnxruntime

    return onnxruntime.InferenceSession(path, _session_options(threads))
