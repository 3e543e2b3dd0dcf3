"""The rows of each workload, and who is timed on them. The first contender is the reference."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import preparation
from preparation import FEATURES, peers_python
from processor import instructions

from edgeuq.modalities.sources import read_all
from edgeuq.modalities.text.reader import TextReader

OURS, OURS_INT8 = "edgeuq", "edgeuq int8"
SOFTMAX, MANY = "edgeuq, softmax", "edgeuq, K = 1,000"
UNCERTAINTY, BARE = "edgeuq, `uncertainty` alone", "Encoder and head as two bare calls"
DECISION, CALL = "edgeuq, `prediction` and `defer`", "ONNX Runtime, logits alone"
BUILT = "edgeuq build"
ON_OPENVINO = ", on openvino"
O2_UNSORTED = "Optimum O2, default use"
STREAMS = "a stream a core"
COPIES = "PyTorch, MC with 20 copies"


@dataclass(frozen=True)
class Contender:
    name: str
    python: str
    function: str
    arguments: dict
    settings: list[dict] = field(default_factory=list)  # to choose the fastest from
    whole_file: bool = True
    slow: bool = False  # timed on fewer rows
    unsorted: bool = False  # so far behind that one round is enough
    cold_start: bool = False
    compiles_shapes: bool = False  # so it meets each shape once before it is timed


@dataclass(frozen=True)
class Workload:
    rows: Any
    turns: list  # groups of rows that are timed one by one
    tuning_rows: Any
    contenders: list[Contender]
    facts: dict
    truth: np.ndarray | None = None  # each row's class, where accuracy is wanted


def _ours(work, name, bundle, arguments=(), **flags):
    settings = {"path": str(work / f"{bundle}.edgeuq"), **dict(arguments)}
    return Contender(name, sys.executable, "edgeuq_mc", settings, **flags)


def _on_both(work, name, bundle, arguments=()):
    yield _ours(work, name, bundle, arguments)
    own = {**dict(arguments), "device": "openvino"}
    yield _ours(work, name + ON_OPENVINO, bundle, own, compiles_shapes=True)


def _peer(work, name, function, path, arguments=(), **flags):
    settings = {"path": str(work / path), **dict(arguments)}
    return Contender(name, str(peers_python(work)), function, settings, **flags)


def _openvino(work, function, full, quantised, **flags):
    """Its mode for one row, and its mode for throughput, in each precision."""
    forms = {"OpenVINO": (full, {}), "OpenVINO, NNCF int8": (quantised, {})}
    if any("bf16" in each for each in instructions()):
        forms["OpenVINO, held to fp32"] = (full, {"precision": "f32"})
    for name, (path, arguments) in forms.items():
        yield _peer(work, name, function, path, arguments, **flags)
        streams = arguments | {"streams": True}
        yield _peer(work, f"{name}, {STREAMS}", function, path, streams, slow=True, **flags)


def text_contenders(work: Path, name: str, sizes: list[int]) -> list[Contender]:
    """After `prepare_text`. A peer takes the fastest of the batch `sizes`."""
    tuned = [{"batch_tokens": size} for size in sizes]
    return [
        *_on_both(work, OURS, name),
        *_on_both(work, OURS_INT8, f"{name}-int8"),
        _peer(work, "Optimum O2", "optimum_tuned", f"{name}/o2", settings=tuned),
        _peer(work, "Optimum O2 int8", "optimum_tuned", f"{name}/o2-int8", settings=tuned),
        *_openvino(
            work,
            "openvino",
            f"{name}/openvino",
            f"{name}/nncf",
            settings=tuned,
            compiles_shapes=True,
        ),
    ]


def text_workload(texts, contenders, one_by_one, rows_a_turn, tuning_rows):
    return Workload(
        texts,
        [texts[start : start + rows_a_turn] for start in range(0, one_by_one, rows_a_turn)],
        sorted(texts, key=len)[len(texts) // 2 :][:tuning_rows],
        contenders,
        {"rows": len(texts)},
    )


def sst2(work: Path, data: Path) -> Workload:
    preparation.prepare_text(work, "sst2", preparation.TEXT_MODEL, data / "sst2/train.csv")
    texts = read_all(data / "sst2/test.csv", TextReader()).inputs
    contenders = text_contenders(work, "sst2", [256, 768])
    if (built := work / "sst2-built.edgeuq").exists():  # by bench/builds.py
        contenders.append(Contender(BUILT, sys.executable, "edgeuq_built", {"path": str(built)}))
    return text_workload(texts, contenders, 240, 4, 40)


def sampling(work: Path, data: Path) -> Workload:
    """What the samples cost, and the tools as they are used without any tuning."""
    texts = sst2(work, data).rows[:200]
    copies = {"copies": 20}
    contenders = [
        _ours(work, OURS, "sst2", cold_start=True),
        _ours(work, SOFTMAX, "sst2", {"k": 0}, whole_file=False),
        _ours(work, MANY, "sst2", {"k": 1000}, whole_file=False),
        _peer(work, COPIES, "pytorch", "sst2/pytorch", copies, whole_file=False, slow=True),
        _peer(work, O2_UNSORTED, "optimum_default", "sst2/o2", unsorted=True, cold_start=True),
    ]
    return text_workload(texts, contenders, 120, 2, 0)


def imdb(work: Path, data: Path) -> Workload:
    """Long texts, through scales that were fixed on short ones."""
    preparation.prepare_text(work, "sst2", preparation.TEXT_MODEL, data / "sst2/train.csv")
    texts = read_all(data / "imdb/validation.csv.gz", TextReader(), limit=24).inputs
    return text_workload(texts, text_contenders(work, "sst2", []), 12, 1, 0)


def pictures(work: Path, data: Path) -> Workload:
    """ResNet-50 has no dropout, so edgeuq gives the uncertainty of its softmax."""
    folder = preparation.prepare_pictures(work, data / "imagenet_samples/photos.tar")
    photos = [str(p) for part in ("validation", "test") for p in sorted(folder.glob(f"{part}/*/*"))]
    tuned = [{"batch_rows": rows} for rows in (1, 4)]
    contenders = [
        *_on_both(work, OURS, "resnet-50", {"k": 0}),
        *_on_both(work, OURS_INT8, "resnet-50-int8", {"k": 0}),
        _peer(
            work,
            "ONNX Runtime, static int8",
            "onnxruntime_pictures",
            "resnet-50/int8.onnx",
            settings=tuned,
        ),
        *_openvino(work, "openvino_pictures", "resnet-50/openvino.xml", "resnet-50/nncf.xml"),
    ]
    turns = [photos[start : start + 3] for start in range(0, 90, 3)]
    return Workload(photos, turns, photos[:8], contenders, {"rows": len(photos)})


def tabular(work: Path, data: Path) -> Workload:
    preparation.prepare_numbers(work)
    rows = np.random.default_rng(0).standard_normal((200_000, FEATURES), np.float32)
    np.save(work / "rows.npy", rows)
    np.save(work / "turn.npy", rows[:300])
    bundle = {"path": str(work / "mlp.edgeuq")}
    deciding = {"path": str(preparation.with_limit(work, rows[:3000]))}
    contenders = [
        _ours(work, OURS, "mlp"),
        _ours(work, SOFTMAX, "mlp", {"k": 0}),
        Contender(UNCERTAINTY, sys.executable, "edgeuq_uncertainty", bundle, whole_file=False),
        Contender(DECISION, sys.executable, "edgeuq_decision", bundle | deciding, whole_file=False),
        _peer(work, CALL, "onnxruntime_call", "mlp.onnx", whole_file=False),
        Contender(BARE, sys.executable, "edgeuq_bare_calls", bundle, whole_file=False),
        _peer(work, COPIES, "pytorch_numbers", "mlp.pt"),
        _peer(work, "ONNX Runtime", "onnxruntime_numbers", "mlp.onnx"),
        _peer(work, "OpenVINO", "openvino_numbers", "mlp.onnx"),
    ]
    turns = [work / "turn.npy"] * 30
    return Workload(work / "rows.npy", turns, None, contenders, {"rows": len(rows)})


WORKLOADS = {each.__name__: each for each in (sst2, imdb, pictures, sampling, tabular)}
