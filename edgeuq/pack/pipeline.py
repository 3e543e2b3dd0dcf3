"""From a bundle and score's options to one checked ONNX file."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from edgeuq.bundle import BundlePath, open_snapshot
from edgeuq.errors import needs_extra
from edgeuq.pack.parity import check_against_score
from edgeuq.runtime.inputs import ShowStep
from edgeuq.runtime.loader import LoadOptions
from edgeuq.runtime.policy import asked_among
from edgeuq.scoring.job import Job
from edgeuq.uncertainty.options import MissLimits, WidthLimits


@dataclass(frozen=True, kw_only=True)
class PackResult:
    """What `pack` wrote, and what its check measured."""

    path: Path
    settings_path: Path
    tokenizer_path: Path | None  # for a model of text
    size: int  # of the ONNX file, in bytes
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    calibrated: bool
    checked_rows: int
    parity_error: float  # the largest difference from `score` in a probability or a value
    companion_paths: tuple[Path, ...] = ()  # what makes the inputs: a tokenizer, or a filter bank


def pack(
    output: str | os.PathLike[str],
    bundle: BundlePath = None,
    *,
    method: str | None = None,
    k: int | None = None,
    seed: int | None = None,
    dropout_rate: float | None = None,
    measure: str | None = None,
    raw: bool = False,
    coverage: float | None = None,
    max_error: float | None = None,
    keep_top: bool | None = None,
    max_miss: MissLimits | None = None,
    max_novelty: float | None = None,
    max_width: WidthLimits | None = None,
    policy: bool = True,
    early_exit: bool | None = None,
    force: bool = False,
    on_progress: ShowStep = lambda step, fraction: None,
) -> PackResult:
    """Write one ONNX graph that gives what `Predictor.score` gives with these options.

    It takes the model's own inputs; the settings that make them are written beside it. A graph
    that differs from `score` is not written. `force` lets it replace an earlier pack's files.
    With `early_exit`, the graph runs each stage only on the rows of a batch that reach it.
    """
    with needs_extra("export", "Packing"):
        from edgeuq.pack import assembly, files

    opened = open_snapshot(bundle)
    targets = files.find_targets(Path(output), opened, force=force)
    on_progress("Loading the bundle", None)
    plan = Job(LoadOptions("cpu"), asked_among(locals())).open(opened)
    on_progress("Joining the graphs", None)
    model = assembly.assemble(plan)
    described = files.describe(model, plan, targets)
    metadata = {"labels": described["labels"], files.SETTINGS_KEY: described}
    content = assembly.serialise(model, {key: json.dumps(v) for key, v in metadata.items()})
    del model  # its weights are in `content`, and the check loads them once more

    on_progress("Checking against score", None)
    checked_rows, parity_error = check_against_score(content, plan)
    written = {targets.model: content}
    written |= {targets.companions[key]: each for key, each in plan.engine.prepare.files().items()}
    # These let a reader see that the files are of one pack.
    described["sha256"] = {p.name: hashlib.sha256(each).hexdigest() for p, each in written.items()}
    written[targets.settings] = f"{json.dumps(described, indent=2)}\n".encode()
    files.write_files(targets.model, written)
    return PackResult(
        path=targets.model,
        settings_path=targets.settings,
        tokenizer_path=targets.companions.get("tokenizer"),
        size=len(content),
        inputs=tuple(item["name"] for item in described["inputs"]),
        outputs=tuple(item["name"] for item in described["outputs"]),
        calibrated=plan.calibrated,
        checked_rows=checked_rows,
        parity_error=parity_error,
        companion_paths=tuple(targets.companions.values()),
    )
