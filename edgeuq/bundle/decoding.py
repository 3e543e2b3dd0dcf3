"""JSON to frozen dataclasses, with every value checked against its annotation."""

import dataclasses
import json
import math
import types
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin

T = TypeVar("T")


class DecodeError(ValueError):
    """A value does not fit its field. The message gives the path to it."""


class NewerFormatError(ValueError):
    """A document that a later release wrote."""


def decode_document(kind: type[T], content: bytes, name: str, newest: int, what: str) -> T:
    """A JSON file that states its `format` and `format_version`. Raises only ValueError."""
    try:
        stored = json.loads(content)
        if not isinstance(stored, dict) or stored.get("format") != name:
            raise DecodeError(f"it does not hold {what}")
        version = stored.get("format_version")
        if type(version) is not int or version < 1:
            raise DecodeError("it has no format version")
        if version > newest:
            raise NewerFormatError(f"it has format {version}, and this edgeuq reads up to {newest}")
        return decode(kind, stored)
    except (json.JSONDecodeError, UnicodeError) as error:
        raise DecodeError("it is not JSON, or is cut short") from error
    except RecursionError as error:
        raise DecodeError("it is nested too deeply") from error


def decode(kind: type[T], value: Any, where: str = "") -> T:
    return cast(T, _decode(kind, value, where))


def _decode(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return _decode_any(value, where)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _decode_fields(kind, value, where)
    if origin in (Union, types.UnionType):
        return _decode_union(arguments, value, where)
    if origin is Literal and any(type(value) is type(a) and value == a for a in arguments):
        return value
    if origin is tuple and isinstance(value, list):
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        if len(kinds) == len(value):
            return tuple(_decode(kinds[i], item, f"{where}[{i}]") for i, item in enumerate(value))
    if origin is list and isinstance(value, list):
        return [_decode(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if kind is float:
        if type(value) in (int, float) and abs(value) < 1e308 and math.isfinite(value):
            return float(value)
    elif type(value) is kind and (kind is not int or abs(value) < 2**63):
        return value
    raise _misfit(value, where)


def _decode_any(value: Any, where: str) -> Any:
    """Whatever JSON can spell. Python also reads NaN and infinity, which no other reader would."""
    if isinstance(value, dict):
        return _decode(dict[str, Any], value, where)
    if isinstance(value, list):
        return _decode(list[Any], value, where)
    return _decode(float, value, where) if isinstance(value, float) else value


def _decode_fields(kind: Any, value: dict[str, Any], where: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    prefix = f"{where}." if where else ""
    if unknown := value.keys() - fields.keys():
        raise DecodeError(f"'{prefix}{min(unknown)}' is not one of {', '.join(fields)}")
    for name, field in fields.items():
        if name not in value and field.default is field.default_factory is dataclasses.MISSING:
            raise DecodeError(f"'{prefix}{name}' is missing")
    return kind(**{n: _decode(fields[n].type, item, prefix + n) for n, item in value.items()})


def _decode_union(options: tuple[Any, ...], value: Any, where: str) -> Any:
    if isinstance(value, dict):
        # Choosing the class first keeps the error about the field that is really wrong.
        classes = [option for option in options if dataclasses.is_dataclass(option)]
        tagged = [c for c in classes if getattr(c, "kind", None) == value.get("kind")]
        if len(classes) == 1 or tagged:
            return _decode((tagged or classes)[0], value, where)
    for option in options:
        try:
            return _decode(option, value, where)
        except DecodeError:
            continue
    raise _misfit(value, where)


def _misfit(value: Any, where: str) -> DecodeError:
    return DecodeError(f"'{where or 'the top level'}' cannot be {repr(value)[:60]}")
