"""Writing a results file, and reading one without trusting it."""

import dataclasses
import json
import os
from pathlib import Path

from edgeuq.atomic import atomic_file
from edgeuq.bench.results import FORMAT, FORMAT_VERSION, Quality, Results
from edgeuq.bundle.decoding import NewerFormatError, decode_document
from edgeuq.errors import EdgeuqError, first_line
from edgeuq.tasks import TASKS

FilePath = str | os.PathLike[str]

_MAX_BYTES = 256_000_000
_INTERVAL_CURVES = ("claimed_low", "claimed_high", "error_low", "error_high")


def write_results(results: Results, path: Path) -> None:
    text = json.dumps(dataclasses.asdict(results), allow_nan=False)
    with atomic_file(path) as stream:
        stream.write(f"{text}\n".encode())


def read_results(path: FilePath) -> Results:
    """Read a file that `edgeuq bench -o` wrote."""
    try:
        if Path(path).stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES:,} bytes")
        content = Path(path).read_bytes()
        results = decode_document(Results, content, FORMAT, FORMAT_VERSION, "edgeuq results")
        _check(results)
    except OSError as error:
        raise EdgeuqError(
            f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
        ) from error
    except NewerFormatError as error:
        raise EdgeuqError(
            f"Cannot read {path}: {error}. "
            "Upgrade edgeuq, or run the bench again with this version."
        ) from error
    except ValueError as error:
        raise EdgeuqError(
            f"Cannot read {path}: {first_line(error)}. Name a file that `edgeuq bench -o` wrote."
        ) from error
    return results


def _check(results: Results) -> None:
    """What the report relies on, beyond each field's type."""
    if not results.runs or not all(run.methods for run in results.runs):
        raise ValueError("its measurements are missing")
    if any(run.task not in TASKS for run in results.runs):
        raise ValueError("it is of a task that this edgeuq does not know")
    for method in (method for run in results.runs for method in run.methods):
        if not method.name.isprintable():
            raise ValueError(f"{method.name!r} cannot be a method's name")
        if not all(map(_has_whole_intervals, filter(None, (method.raw, method.calibrated)))):
            raise ValueError(f"the intervals of {method.name} are incomplete")
    if any(not each.chosen.name for each in results.recommendations):
        raise ValueError("it recommends a method without a name")


def _has_whole_intervals(quality: Quality) -> bool:
    if quality.curves.keys().isdisjoint(_INTERVAL_CURVES):
        return True
    lengths = {len(quality.curves.get(name, ())) for name in _INTERVAL_CURVES}
    return len(lengths) == 1 and 0 not in lengths
