"""The results as Markdown: a table for each workload, and the ratios that follow from it."""

import itertools
import statistics
from collections.abc import Iterator

import workloads as names


def as_markdown(stored: dict) -> str:
    return "\n".join(line for name, result in stored.items() for line in _section(name, result))


def _section(name: str, result: dict) -> Iterator[str]:
    yield f"\n### {name}: {result['facts']['rows']:,} rows\n"
    yield f"{result['processor']}, with {', '.join(result['instructions'])}\n"
    yield "| | Row p50, ms | Mean | p95 | File, rows/s | Same labels | Mean change |"
    yield "| --- | --: | --: | --: | --: | --: | --: |"
    for contender, found in result["contenders"].items():
        cells = [f"{found['row_ms'][key]:.3g}" for key in ("p50", "mean", "p95")]
        if found["file_seconds"]:
            cells += [
                f"{result['facts']['rows'] / _file(found):,.1f}",
                f"{found['same_labels']:.2%}",
                f"{found['mean_change']:.4f}",
            ]
        yield f"| {contender} | {' | '.join([*cells, '', '', ''][:6])} |"
    yield ""
    for contender, run in result["first_answer"].items():
        yield f"- First answer, {contender}: {run['seconds']:.2f} s, {run['mib']:.0f} MiB"
    for what, ratio in _ratios(result):
        yield f"- {what}: {ratio:.3f}"


def _file(found: dict) -> float:
    return statistics.median(found["file_seconds"]) if found["file_seconds"] else float("inf")


def _ratios(result: dict) -> Iterator[tuple[str, float]]:
    found = result["contenders"]
    row = {name: each["row_ms"] for name, each in found.items()}
    peers = [name for name in found if not name.startswith("edgeuq")]
    for ours in (names.OURS, names.OURS_INT8):
        rivals = [name for name in peers if ("int8" in name) == ("int8" in ours)]
        if any("held to fp32" in name for name in rivals):  # so OpenVINO's own choice is bf16
            rivals = [name for name in rivals if "OpenVINO" not in name or "fp32" in name]
        if ours in found and rivals:
            built = [names.BUILT] if ours == names.OURS_INT8 else []
            for own in filter(found.__contains__, [ours, ours + names.ON_OPENVINO, *built]):
                for key in ("p50", "p95"):
                    fastest = min(row[name][key] for name in rivals)
                    yield f"{own}: speed-up at its precision, row {key}", fastest / row[own][key]
                fastest = min(_file(found[name]) for name in rivals)
                yield f"{own}: speed-up at its precision, file", fastest / _file(found[own])
    ours = row[names.OURS]
    if names.O2_UNSORTED in found:
        seconds = _file(found[names.OURS])
        yield "Speed-up on Optimum in default use", _file(found[names.O2_UNSORTED]) / seconds
    if names.COPIES in found:
        yield "Speed-up on PyTorch MC", row[names.COPIES]["p50_slow_turns"] / ours["p50_slow_turns"]
    if names.MANY in found:
        for name, key in itertools.product((names.OURS, names.MANY), ("p50", "mean")):
            yield f"{name} over softmax, row {key}", row[name][key] / row[names.SOFTMAX][key]
    if names.BARE in found:
        for name in ("ONNX Runtime", names.CALL):
            yield f"{names.DECISION} over {name}", row[names.DECISION]["p50"] / row[name]["p50"]
        for name in (names.UNCERTAINTY, names.OURS):
            yield f"{name} over the two bare calls", row[name]["p50"] / row[names.BARE]["p50"]
