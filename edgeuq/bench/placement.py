"""Finding heavy nodes that a provider left to the CPU, which ONNX Runtime does in silence."""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from edgeuq.bundle import Graph
from edgeuq.runtime.devices.discovery import PROVIDERS
from edgeuq.runtime.devices.onnx_runner import OnnxRunner, Tuning
from edgeuq.runtime.devices.session import Session, download
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.heads import HeadRun
from edgeuq.uncertainty.samplers import SAMPLERS, Sampling

# Arithmetic on shapes belongs on the CPU, and is no cause for a warning.
_HEAVY = re.compile("MatMul|Gemm|Conv|Attention|Einsum|LSTM|GRU|RNN")


def heavy_nodes_on_cpu(engine: Engine, samplings: Sequence[Sampling], row: Any) -> dict[str, int]:
    """How many nodes of each heavy operator ran on the CPU, from a profile of one row."""
    prepared = engine.prepare(row)
    ((positions, tokens),) = engine.batches(prepared, ())
    encoded = engine.encode(engine.feed(prepared, positions, tokens))
    for sampling in samplings:  # this adds whatever else their heads read
        engine.sample(encoded, engine.method(sampling), tokens, 1)
    values = [{name: download(tensor) for name, tensor in each.items()} for each in encoded]
    heads = {run.graph for sampling in samplings for run in engine.method(sampling).runs}
    profiles: dict[str, Counter[str]] = {}
    with tempfile.TemporaryDirectory() as folder:

        def profiled(graph: Graph) -> Session:
            tuning = Tuning(profile_to=Path(folder, "profile"))
            return Session(engine.bundle.graph(graph.file), engine.device, engine.threads, tuning)

        for encoder, known in zip(engine.bundle.manifest.encoders, values, strict=False):
            for stage in encoder.stages:
                session = profiled(stage)
                session.run({name: known[name] for name in stage.inputs}, stage.outputs)
                profiles[stage.file] = _heavy_on_cpu(session)
        for head in heads:
            session = profiled(head)
            run = HeadRun(head, session, SAMPLERS["none"], Sampling())
            run(values[head.encoder], tokens, engine.budget, head.outputs)
            profiles[head.file] = _heavy_on_cpu(session)
    return dict(sum(profiles.values(), Counter[str]()))


def _heavy_on_cpu(session: Session) -> Counter[str]:
    events = json.loads(Path(cast(OnnxRunner, session.runner).native.end_profiling()).read_bytes())
    operators = {
        event["name"]: event["args"]["op_name"]
        for event in events
        if event.get("args", {}).get("provider") == PROVIDERS["cpu"].name
    }
    return Counter(filter(_HEAVY.search, operators.values()))
