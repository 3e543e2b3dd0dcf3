"""JSON to frozen dataclasses, with every value checked against its annotation."""

import dataclasses
import math
import types
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin

T = TypeVar("T")


class DecodeError(ValueError):
    """A value does not fit its field. The message gives the path to it."""


def decode(kind: type[T], value: Any, where: str = "") -> T:
    return cast(T, _decode(kind, value, where))


def _decode(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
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
    elif type(value) is kind:
        return value
    raise _misfit(value, where)


def _decode_fields(kind: Any, value: dict[str, Any], where: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    prefix = f"{where}." if where else ""
    for name in value.keys() - fields.keys():
        raise DecodeError(f"'{prefix}{name}' is not one of {', '.join(fields)}")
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
