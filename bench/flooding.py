"""The server's memory while 32 clients send the worst requests that its limits allow.

    python bench/flooding.py sst2.edgeuq

The bundle is one for text, and the other modalities get made-up models. Each client takes its
modality's requests in turn, and every fourth leaves its answers unread for a second. A good client
sends one small request after another. Memory is the server's peak resident size, from /proc.
"""

import argparse
import contextlib
import http.client
import io
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import soundfile
from PIL import Image

from edgeuq.export import export
from edgeuq.serve import admission, costs

CLIENTS = 32
RNG = np.random.default_rng(0)


def linear(folder, shape, classes, **options):
    sizes = ", ".join(map(str, shape))
    text = (
        f"g (float[n, {sizes}] x) => (float[n, {classes}] y) {{ f = Flatten(x) y = MatMul(f, w) }}"
    )
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    weights = RNG.normal(0, 0.01, (np.prod(shape), classes)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, folder / "model.onnx")
    return export(folder / "model.onnx", folder / "m.edgeuq", force=True, **options).path


def predict(inputs, **more):
    document = {"inputs": inputs, **more}
    return "/predict", json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode(), {}


def whole(content):
    return "/predict", content, {}


def tensor(shape, datatype, data, **parameters):
    given = {"name": "values", "shape": shape, "datatype": datatype}
    given["parameters"] = {"binary_data_size": len(data)}
    head = json.dumps({"inputs": [given], "parameters": parameters}).encode()
    return "/v2/models/m/infer", head + data, {"inference-header-content-length": str(len(head))}


def files(content, cost):
    count = min(1024, costs.MOST_IN_ALL // cost, (admission.MOST_BYTES - 999) // (len(content) + 4))
    return tensor([count], "BYTES", (len(content).to_bytes(4, "little") + content) * count)


def of_any_model():
    """JSON of each kind of value, just within the limit on what it parses to."""
    most = admission.MOST_PARSED_BYTES - 2**16
    return [
        predict([[[]] * (most // 107)]),
        predict([[{"a": 0.5}] * (most // 533)]),
        predict([[0.5] * (most // 73)]),
        predict([["ab"] * (most // 99)]),
        predict(["\N{GRINNING FACE}" + "a" * (most // 9 - 999)]),
        whole(b" " * admission.MOST_BYTES),
    ]


def texts(_, bundle):
    most = costs.MOST_TEXT_BYTES
    worst = [
        predict(["!" * most] * 127),
        predict(["a b " * 4000] * 1024),
        predict([["! " * 1000, "!" * (most - 2000)]] * 100),
        predict(["\ufdfa" * (most // 3)] * 56),
        predict(["!" * 2000]),
    ]
    return bundle, predict(["a fine film"]), worst


def pictures(folder, _):
    def saved(mode, pixels, form, **options):
        side, turned = int(pixels**0.5), Image.Exif()
        turned[0x0112] = 6
        Image.new(mode, (side, side)).save(file := io.BytesIO(), form, exif=turned, **options)
        return file.getvalue()

    most = costs.MOST_PIXELS
    large = [
        saved("CMYK", most["other"], "JPEG", progressive=True),
        saved("RGB", most["JPEG"], "JPEG", progressive=True, subsampling=0),
        saved("P", most["other"], "PNG", transparency=0),
        saved("RGBA", most["WEBP"], "WEBP", lossless=True),
        saved("RGBA", most["AVIF"], "AVIF", speed=10, subsampling="4:4:4"),
    ]
    worst = [
        *map(whole, large),
        files(large[2], most["other"]),
        files(saved("RGBA", 2**17, "PNG"), 2**17),
    ]
    worst += [
        predict([[[[0, 0, 0]] * 640] * 480]),
        tensor([1, 2300, 2300, 3], "UINT8", bytes(2300**2 * 3)),
    ]
    bundle = linear(folder, (3, 224, 224), 10, preprocess={"size": 224})
    return bundle, whole(saved("RGB", 640 * 480, "JPEG")), worst


def clips(folder, _):
    def saved(seconds, rate, channels):
        silence = np.zeros((int(seconds * rate), channels), np.int16)
        soundfile.write(file := io.BytesIO(), silence, rate, format="FLAC")
        return file.getvalue()

    worst = [
        whole(saved(10, 384_000, 8)),
        files(saved(10, 384_000, 8), 30_720_000),
        files(saved(8, 16_000, 1), 128_000),
        predict([[0.5] * 160_000] * 5, sample_rate=16_000),
        predict([[0.5] * 160] * 1024, sample_rate=16),
        tensor([50, 160_000], "INT16", bytes(16_000_000), sample_rate=16_000),
    ]
    bundle = linear(folder, (160_000,), 10, preprocess={"sample_rate": 16_000, "seconds": 10})
    return bundle, whole(saved(1, 16_000, 1)), worst


def numbers(folder, _):
    worst = [
        predict(RNG.normal(size=(690, 850)).round(1).tolist()),
        tensor([1024, 850], "FP64", RNG.normal(size=(1024, 850)).tobytes()),
        tensor([1024, 1700], "UINT8", bytes(1024 * 1700)),
        predict([{f"{row}": 0} for row in range(1024)]),
    ]
    return linear(folder, (850,), 1000), predict([[0.5] * 850]), worst


def mib(process, field):
    return (
        int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
        / 1024
    )


def flood(bundle, good, worst, seconds):
    command = [sys.executable, "-m", "edgeuq", "serve", "-b", bundle, "--port", "0"]
    environment = os.environ | {"EDGEUQ_API_KEY": ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        address = next(filter(None, (re.search(r"http://(\S+)", x) for x in server.stderr)))[1]
        threading.Thread(target=server.stderr.read, daemon=True).start()

        def ask(request, pause=0):
            with contextlib.closing(http.client.HTTPConnection(address)) as connection:
                try:
                    connection.request("POST", *request)
                    response = connection.getresponse()
                    time.sleep(pause)
                    response.read()
                except (OSError, http.client.HTTPException):
                    return "cut off"
                return response.status

        def misbehave(client):
            for request in itertools.islice(itertools.cycle(worst), client, None):
                if time.monotonic() > end:
                    return
                others[ask(request, pause=client % 4 == 0)] += 1

        assert ask(good) == 200
        idle, end = mib(server, "VmRSS"), time.monotonic() + seconds
        own, others, waits = Counter(), Counter(), []
        for client in range(CLIENTS):
            threading.Thread(target=misbehave, args=(client,), daemon=True).start()
        while (start := time.monotonic()) < end:
            own[ask(good)] += 1
            waits.append(time.monotonic() - start)
            time.sleep(0.05)
        peak, statuses = mib(server, "VmHWM"), dict(others)
        server.terminate()
        server.wait()
    return (
        f"{idle:.0f} | {peak - idle:.0f} | {own[200]} of {len(waits)} | {np.median(waits):.2f} s | "
        f"{max(waits):.1f} s | {time.monotonic() - start:.0f} s | {statuses}"
    )


def main():
    kinds = {each.__name__: each for each in (texts, pictures, clips, numbers)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--only", nargs="+", choices=kinds, default=list(kinds))
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    print(
        "| | Idle MiB | Peak above it | Answered | Median wait | Longest | To stop | The others |"
    )
    for name in given.only:
        with tempfile.TemporaryDirectory() as folder:
            bundle, good, worst = kinds[name](Path(folder), given.bundle)
            print(
                f"| {name} | {flood(bundle, good, worst + of_any_model(), given.seconds)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
