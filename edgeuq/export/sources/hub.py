"""Single files of a model that lies in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any

from edgeuq.errors import needs_extra
from edgeuq.export.sources.libraries import explained


def find_file(location: str, name: str) -> Path | None:
    """None also where the hub cannot be reached, which loading the model then reports."""
    if Path(location).is_dir():
        return path if (path := Path(location, name)).is_file() else None
    with needs_extra("export", "Loading a model from the hub"):
        from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(location, name))
    except Exception:
        return None


def read_json(location: str, name: str) -> Any:
    """Empty where there is no such file."""
    if (path := find_file(location, name)) is None:
        return {}
    with explained(f"Cannot read the {name} in {location}", "Save the model again."):
        return json.loads(path.read_bytes())
