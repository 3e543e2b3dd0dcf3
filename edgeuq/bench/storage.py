"""Writing a results file, and reading one without trusting it."""

import dataclasses
import json
import os
from pathlib import Path

from edgeuq.atomic import atomic_file
from edgeuq.bench.results import FORMAT, FORMAT_VERSION, Results
from edgeuq.bundle.decoding import decode
from edgeuq.errors import EdgeuqError, first_line

FilePath = str | os.PathLike[str]

_MAX_BYTES = 256_000_000


def write_results(results: Results, path: Path) -> None:
    text = json.dumps(dataclasses.asdict(results), allow_nan=False)
    with atomic_file(path) as stream:
        stream.write(f"{text}\n".encode())


def read_results(path: FilePath) -> Results:
    """Read a file that `edgeuq bench -o` wrote."""
    try:
        if Path(path).stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES:,} bytes")
        return _decode(json.loads(Path(path).read_bytes()), path)
    except OSError as error:
        raise EdgeuqError(
            f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
        ) from error
    except (ValueError, RecursionError) as error:
        is_json = not isinstance(error, json.JSONDecodeError | UnicodeError)
        cause = first_line(error) if is_json else "it is not JSON, or is cut short"
        raise EdgeuqError(
            f"Cannot read {path}: {cause}. Name a file that `edgeuq bench -o` wrote."
        ) from error


def _decode(stored: object, path: FilePath) -> Results:
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise ValueError("it does not hold edgeuq results")
    version = stored.get("format_version")
    if type(version) is not int or version < 1:
        raise ValueError("it has no format version")
    if version > FORMAT_VERSION:
        raise EdgeuqError(
            f"{path} has results format {version}, and this edgeuq reads up to {FORMAT_VERSION}. "
            "Upgrade edgeuq, or run the bench again with this version."
        )
    results = decode(Results, stored)
    if not results.runs or not all(run.methods for run in results.runs):
        raise ValueError("its measurements are missing")
    return results
