"""Finding the module that a task or a modality keeps for one command.

Those modules may need torch, onnx or matplotlib, so nothing imports them by name.
"""

import importlib
from typing import Any, Literal

Purpose = Literal["bench", "charts", "export", "fit", "monitor", "pack", "serve"]


def module_for(command: Purpose, owner: object) -> Any:
    """`owner` is a task or a modality, or its class, as its folder's `__init__.py` defines it."""
    return importlib.import_module(f"{owner.__module__}.{command}")
