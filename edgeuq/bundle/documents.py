"""Stored JSON documents as frozen dataclasses, with every value checked against its annotation.

The standard library reads and writes the JSON, since msgspec refuses a file name that is not
valid Unicode, and a document may hold one.
"""

import dataclasses
import json
import math
from typing import Any, TypeVar

import msgspec

from edgeuq.bundle import migrate
from edgeuq.modalities import SETTINGS, Preprocess
from edgeuq.version import FORMAT_VERSION

T = TypeVar("T")


class NewerFormatError(ValueError):
    """A document that a later release wrote."""


def encode_document(document: Any, **layout: Any) -> bytes:
    stored = dataclasses.asdict(document) | {"format_version": FORMAT_VERSION}
    return json.dumps(stored, allow_nan=False, **layout).encode()


def decode_document(kind: type[T], content: bytes, name: str, what: str, **known: Any) -> T:
    """One that states its `format` and `format_version`. Raises only ValueError.

    `known` is whatever else the migration of such a document needs.
    """
    try:
        stored = parse_json(content)
        if not isinstance(stored, dict) or stored.get("format") != name:
            raise ValueError(f"it does not hold {what}")
        version = stored.get("format_version")
        if type(version) is not int or version < 1:
            raise ValueError("it has no format version")
        if version > FORMAT_VERSION:
            raise NewerFormatError(
                f"it has format {version}, and this edgeuq reads up to {FORMAT_VERSION}"
            )
        return decode(kind, migrate.lift(name, version, stored, **known))
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError("it is not JSON, or is cut short") from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def parse_json(content: bytes) -> Any:
    """Python also reads NaN, infinity and integers of any size, which no other reader would."""
    return json.loads(content, parse_float=_finite, parse_constant=_finite, parse_int=_of_64_bits)


def decode(kind: type[T], stored: Any) -> T:
    try:
        value = msgspec.convert(stored, kind, dec_hook=_own_type)
    except msgspec.ValidationError as error:  # which is no ValueError in msgspec 0.19
        raise ValueError(str(error)) from error
    _refuse_unknown_fields(stored, value, "$")
    return value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"it holds {text[:30]}, which is not a finite number")
    return number


def _of_64_bits(text: str) -> int:
    if abs(number := int(text)) >= 2**63:
        raise ValueError(f"it holds {text[:30]}, which is too large")
    return number


def _own_type(kind: type, stored: Any) -> Any:
    """msgspec cannot choose among dataclasses. An array, it only checks to be one."""
    if kind is not Preprocess:
        return stored
    if not isinstance(stored, dict) or stored.get("kind") not in SETTINGS:
        raise ValueError(f"Expected an object whose `kind` is one of {', '.join(SETTINGS)}")
    return msgspec.convert(stored, SETTINGS[stored["kind"]])


def _refuse_unknown_fields(stored: Any, value: Any, path: str) -> None:
    """msgspec passes over them, and a misspelt field would take its default without a word."""
    if isinstance(stored, dict):
        fields = value if isinstance(value, dict) else vars(value)
        for name, item in stored.items():
            if name not in fields:
                raise ValueError(f"`{path}.{name}` is not one of {', '.join(fields)}")
            _refuse_unknown_fields(item, fields[name], f"{path}.{name}")
    elif isinstance(stored, list) and stored and isinstance(stored[0], dict):
        for at, pair in enumerate(zip(stored, value, strict=True)):
            _refuse_unknown_fields(*pair, f"{path}[{at}]")
