"""Storing a dataclass in the oldest format version that can hold it.

A field that a later version added is left out while it has its default. So a bundle that uses
nothing new still opens in an earlier release, and one that does is refused there by its version.
"""

import dataclasses
from dataclasses import field
from typing import Any, TypeVar

T = TypeVar("T")


def since(version: int, default: T) -> T:
    """A field whose default must mean what earlier versions did without it."""
    # Encoded rows know their model by the repr of its settings, which must therefore stay.
    return field(default=default, repr=False, metadata={"since": version})


def as_stored(value: Any) -> Any:
    """As `dataclasses.asdict`, without the fields that need not be there."""
    if dataclasses.is_dataclass(value):
        return {each.name: as_stored(getattr(value, each.name)) for each in stored_fields(value)}
    if isinstance(value, dict):
        return {name: as_stored(item) for name, item in value.items()}
    return [as_stored(item) for item in value] if isinstance(value, tuple | list) else value


def version_needed(value: Any) -> int:
    """A whole class that a later version added says so in its `first_format`."""
    versions = [getattr(value, "first_format", 1)]
    if dataclasses.is_dataclass(value):
        for each in stored_fields(value):
            versions += [each.metadata.get("since", 1), version_needed(getattr(value, each.name))]
    elif isinstance(value, dict | tuple | list):
        versions += map(version_needed, value.values() if isinstance(value, dict) else value)
    return int(max(versions))


def later_values(value: Any) -> dict[str, Any]:
    """What a dataclass holds beyond its repr."""
    return {each.name: getattr(value, each.name) for each in stored_fields(value) if each.metadata}


def stored_fields(value: Any) -> list["dataclasses.Field[Any]"]:
    def is_needed(each: "dataclasses.Field[Any]") -> bool:
        held = getattr(value, each.name)
        # An array cannot be asked whether it differs from None.
        return held is not None if each.default is None else bool(held != each.default)

    return [f for f in dataclasses.fields(value) if "since" not in f.metadata or is_needed(f)]
