"""The rows of each workload, and who is timed on them. The first contender is the reference."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from preparation import FEATURES, peers_python
from tokenizers import Tokenizer

from edgeuq.modalities.reading import read_all
from edgeuq.modalities.text.reader import TextReader

OURS, OURS_INT8 = "edgeuq, MC K = 20", "edgeuq int8, MC K = 20"
OURS_EXITS = "edgeuq int8, early exit, MC K = 20"
SOFTMAX, MANY = "edgeuq, softmax", "edgeuq, MC K = 1,000"
BARE = "edgeuq's two session calls alone"
DEFAULT, O2_UNSORTED = "Optimum, default use", "Optimum O2, file order"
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


@dataclass(frozen=True)
class Workload:
    rows: Any
    turns: list  # groups of rows that are timed one by one
    tuning_rows: Any
    contenders: list[Contender]
    facts: dict


def _ours(work, name, bundle, arguments=(), **flags):
    settings = {"path": str(work / f"{bundle}.edgeuq"), **dict(arguments)}
    return Contender(name, sys.executable, "edgeuq_mc", settings, **flags)


def _peer(work, name, function, path, arguments=(), **flags):
    settings = {"path": str(work / path), **dict(arguments)}
    return Contender(name, str(peers_python(work)), function, settings, **flags)


def _text_contenders(work: Path, sizes: list[int]) -> list[Contender]:
    tuned = {"settings": [{"batch_tokens": size} for size in sizes]}
    streams = {"settings": [each | {"hint": "THROUGHPUT"} for each in tuned["settings"]]}
    return [
        _ours(work, OURS, "sst2", cold_start=True),
        _peer(work, O2_UNSORTED, "optimum_default", "optimum/o2", unsorted=True),
        _peer(work, "Optimum O2, sorted", "optimum_tuned", "optimum/o2", **tuned),
        _peer(work, "OpenVINO, sorted", "openvino", "optimum/plain", **tuned),
        _peer(work, "OpenVINO, a stream a core", "openvino", "optimum/plain", **streams),
        _ours(work, OURS_INT8, "sst2-int8", cold_start=True),
        _peer(work, "Optimum int8, sorted", "optimum_tuned", "optimum/int8", **tuned),
        _peer(work, "Optimum O2 int8, sorted", "optimum_tuned", "optimum/o2-int8", **tuned),
    ]


def _text_workload(work, texts, contenders, one_by_one, rows_a_turn, tuning_rows):
    tokenizer = Tokenizer.from_file(str(work / "sst2.edgeuq/tokenizer.json"))
    tokenizer.enable_truncation(512)
    lengths = [len(each.ids) for each in tokenizer.encode_batch(texts)]
    return Workload(
        texts,
        [texts[start : start + rows_a_turn] for start in range(0, one_by_one, rows_a_turn)],
        sorted(texts, key=len)[len(texts) // 2 :][:tuning_rows],
        contenders,
        {"rows": len(texts), "tokens": sum(lengths), "gflop": round(_gflop(work, lengths))},
    )


def _gflop(work: Path, lengths: list[int]) -> float:
    """The weight products that edgeuq's encoder needs for these rows, without any padding."""
    graph = onnx.load(work / "sst2.edgeuq/encoder.onnx", load_external_data=False).graph
    weights = {each.name: np.prod(each.dims) for each in graph.initializer}
    axes = {v.name: [d.dim_param for d in v.type.tensor_type.shape.dim] for v in graph.value_info}
    return sum(
        2e-9
        * weights[node.input[1]]
        * (sum(lengths) if "tokens" in axes[node.output[0]] else len(lengths))
        for node in graph.node
        if node.op_type in ("MatMul", "Gemm") and node.input[1] in weights
    )


def sst2(work: Path, data: Path) -> Workload:
    texts = read_all(data / "sst2/validation.csv", TextReader()).inputs
    contenders = _text_contenders(work, [256, 768])
    contenders[1:1] = [
        _ours(work, SOFTMAX, "sst2", {"k": 0}, whole_file=False),
        _ours(work, MANY, "sst2", {"k": 1000}, whole_file=False),
        _peer(
            work, COPIES, "pytorch", "optimum/pytorch", {"copies": 20}, whole_file=False, slow=True
        ),
        _peer(work, "PyTorch, sorted", "pytorch", "optimum/pytorch", unsorted=True),
        _peer(work, DEFAULT, "optimum_default", "optimum/plain", unsorted=True, cold_start=True),
    ]
    return _text_workload(work, texts, contenders, 160, 2, 40)


def exits(work: Path, data: Path) -> Workload:
    """On the test rows, since the validation rows set the exits' thresholds."""
    texts = read_all(data / "sst2/test.csv", TextReader(), limit=600).inputs
    contenders = [each for each in _text_contenders(work, []) if "int8" in each.name]
    contenders.insert(0, _ours(work, OURS, "sst2", unsorted=True))
    contenders.insert(2, _ours(work, OURS_EXITS, "sst2-int8-exits", {"early_exit": True}))
    return _text_workload(work, texts, contenders, 300, 3, 0)


def imdb(work: Path, data: Path) -> Workload:
    texts = read_all(data / "imdb/validation.csv.gz", TextReader(), limit=32).inputs
    return _text_workload(work, texts, _text_contenders(work, [256, 1024]), 12, 1, 3)


def tabular(work: Path, data: Path) -> Workload:
    rows = np.random.default_rng(0).standard_normal((200_000, FEATURES), np.float32)
    np.save(work / "rows.npy", rows)
    np.save(work / "turn.npy", rows[:300])
    bare = {"path": str(work / "mlp.edgeuq")}
    contenders = [
        _ours(work, OURS, "mlp"),
        _ours(work, SOFTMAX, "mlp", {"k": 0}),
        Contender(BARE, sys.executable, "edgeuq_bare_calls", bare, whole_file=False),
        _peer(work, COPIES, "pytorch_numbers", "mlp.pt"),
        _peer(work, "ONNX Runtime", "onnxruntime_numbers", "mlp.onnx"),
        _peer(work, "OpenVINO", "openvino_numbers", "mlp.onnx"),
    ]
    turns = [work / "turn.npy"] * 30
    return Workload(work / "rows.npy", turns, None, contenders, {"rows": len(rows)})


WORKLOADS = {"sst2": sst2, "imdb": imdb, "tabular": tabular, "exits": exits}
