"""Writing a results file, and reading one without trusting it."""

import dataclasses
import json
import os
from pathlib import Path

from edgeuq.atomic import atomic_file
from edgeuq.bench.results import FORMAT, FORMAT_VERSION, Results
from edgeuq.bundle.decoding import NewerFormatError, decode_document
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
        content = Path(path).read_bytes()
        results = decode_document(Results, content, FORMAT, FORMAT_VERSION, "edgeuq results")
        if not results.runs or not all(run.methods for run in results.runs):
            raise ValueError("its measurements are missing")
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
