"""What keeps TensorRT from building its engines again: ranges of shapes, and a cache."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from edgeuq.bundle import Bundle, Graph, HeadGraph
from edgeuq.modalities.modality import Lengths, ModelInput
from edgeuq.runtime.devices.discovery import onnxruntime

_PROFILE = "trt_profile_"
_TYPICAL_TOKENS = 64


def engine_options(bundle: Bundle, graph: Graph, most_rows: int) -> dict[str, str]:
    manifest = bundle.manifest
    profile = _profile(graph, manifest.inputs, manifest.modality.lengths, most_rows)
    # ONNX Runtime finds a cached engine by the graph's names and not by its weights, so it would
    # give a retrained model the old one. Each content has a folder of its own.
    sums = [manifest.files[graph.file].sha256, bundle.weights_id, onnxruntime().__version__]
    sums.append(os.environ.get("NVIDIA_TF32_OVERRIDE", "0"))  # an engine runs as it was built
    key = hashlib.sha256(repr((sums, profile)).encode()).hexdigest()[:16]
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        (folder := cache / "edgeuq" / "tensorrt" / key).mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # no home, or a read-only one, only makes each start slow
        return profile
    return profile | {
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": str(folder),
        "trt_timing_cache_enable": "True",
        "trt_timing_cache_path": str(folder),
    }


def options_after(error: Exception, options: Mapping[str, str]) -> dict[str, str] | None:
    """The options to try next, if the profile was refused.

    Where TensorRT takes a graph in pieces, as around fused attention, ONNX Runtime wants a range
    for every value between them, or for none. With none it widens its own, and caches them too.
    """
    kept = {name: value for name, value in options.items() if not name.startswith(_PROFILE)}
    return kept if "shape profiles" in str(error) and kept != options else None


def _profile(
    graph: Graph, inputs: Sequence[ModelInput], lengths: Lengths, most_rows: int
) -> dict[str, str]:
    """Only for a graph that reads the model's own inputs, whose shapes the manifest has."""
    shapes = {item.name: item.shape for item in inputs if item.name in graph.inputs}
    if isinstance(graph, HeadGraph) or len(shapes) < len(graph.inputs):
        return {}
    ranges = {
        "min": {"batch": 1, "tokens": max(lengths.fewest, 1)},
        "opt": {"batch": most_rows, "tokens": lengths.clip(_TYPICAL_TOKENS)},
        "max": {"batch": most_rows, "tokens": lengths.most},
    }
    for end, sizes in ranges.items():  # the longest clip that has so many frames, or the shortest
        sizes["samples"] = lengths.first + (end != "min") * (sizes["tokens"] * lengths.step - 1)
    return {
        f"{_PROFILE}{end}_shapes": ",".join(
            f"{name}:{'x'.join(str(sizes.get(str(size), size)) for size in shape)}"
            for name, shape in shapes.items()
        )
        for end, sizes in ranges.items()
    }
