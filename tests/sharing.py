"""Where the bundles lie that tests make once and share."""

import os
from pathlib import Path


def shared_folder(tmp_path_factory):
    """EDGEUQ_EXPORTS names one that outlasts the run, for a Python that cannot export."""
    if kept := os.environ.get("EDGEUQ_EXPORTS"):
        return Path(kept)
    base = tmp_path_factory.getbasetemp()
    return base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base
