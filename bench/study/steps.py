"""Keeping each finished step in a file, so that the study can go on from where it stopped."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


def kept(path: Path, compute: Callable[[], Any]) -> Any:
    """What `compute` gives, by way of a JSON file. It runs only if the file is not there."""
    if not path.exists():
        text = json.dumps(compute())
        write_whole(path, lambda unfinished: unfinished.write_text(text))
    return json.loads(path.read_text())


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write(unfinished := path.with_stem("unfinished"))
    unfinished.replace(path)
