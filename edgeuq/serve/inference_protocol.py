"""The Open Inference Protocol, version 2, with Triton's extension for binary tensors."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.modalities import Modality
from edgeuq.serve.modalities import REQUEST_INPUTS, RequestInput, TensorLayout
from edgeuq.serve.requests import MOST_ROWS, Answer, Asked, Refusal, check_row_count, json_object
from edgeuq.tables.table import show

HEADER_LENGTH = "inference-header-content-length"  # of the JSON, where binary data follows it
MODEL_VERSION = "1"  # the protocol's clients count versions; a bundle's own is a parameter

_NUMBERS = {
    "BOOL": "?",
    **{f"INT{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}
_OF_KIND = {"b": "BOOL", "i": "INT64", "u": "INT64", "f": "FP64"}
_PREFIX = 4  # bytes that give the length of each element of BYTES
_MOST_AXES = 16
_PIECE = 2**14  # values
_EXAMPLE = '{"inputs": [{"name": ..., "shape": [...], "datatype": ..., "data": [...]}]}'


@dataclass(frozen=True)
class Inference:
    """One request."""

    asked: Asked
    outputs: Mapping[str, bool]  # whether each is wanted as binary data
    id: Any


def output_layouts(fields: Mapping[str, Array]) -> list[TensorLayout]:
    return [
        TensorLayout(name, _datatype(values), (-1, *values.shape[1:]))
        for name, values in fields.items()
    ]


def split_body(body: bytes, header_length: str | None) -> tuple[bytes, memoryview]:
    """The JSON, and the binary data that follows it."""
    split = len(body)
    if header_length is not None:
        is_count = header_length.isascii() and header_length.isdigit() and len(header_length) < 12
        if not is_count or (split := int(header_length)) > len(body):
            raise _bad(f"The header {HEADER_LENGTH} must count the body's first bytes, its JSON.")
    return body[:split], memoryview(body)[split:]


def read_inference(
    text: bytes,
    binary: memoryview,
    modality: Modality,
    fields: Mapping[str, Array],
    make_room: Callable[[int], None],
) -> Inference:
    own = REQUEST_INPUTS[modality.settings.kind]
    document, layout = json_object(text, _EXAMPLE), own.tensor(modality)
    tensors, parameters = document["inputs"], _parameters(document)
    if len(tensors) != 1 or not isinstance(tensors[0], dict):
        raise _bad(f"This model takes one input, named {layout.name!r}. Send {_EXAMPLE}.")
    if (name := tensors[0].get("name")) != layout.name:
        raise _bad(f"This model's input is named {layout.name!r}, not {show(name)}.")
    values = _tensor(tensors[0], binary, layout, own)
    if binary:  # numbers are read where they lie, but may be widened later
        make_room(3 * len(binary) if values.dtype == object else own.bytes_a_value * values.size)
    asked = Asked(list(values), parameters.get("sample_rate"), False)
    is_binary = bool(parameters.get("binary_data_output"))
    wanted = document.get("outputs") or [{"name": name} for name in fields]
    outputs = {}
    for output in wanted if isinstance(wanted, list) else [wanted]:
        name = output.get("name") if isinstance(output, dict) else output
        if not isinstance(output, dict) or not isinstance(name, str) or name not in fields:
            raise _bad(f"There is no output {show(name)}. Name any of: {', '.join(fields)}.")
        outputs[name] = bool(_parameters(output).get("binary_data", is_binary))
    return Inference(asked, outputs, document.get("id"))


def write_inference(
    inference: Inference, answer: Answer, model: str
) -> tuple[list[bytes], list[bytes]]:
    """The pieces of the JSON, and of the binary data that follows it."""
    document: dict[str, Any] = {"model_name": model, "model_version": MODEL_VERSION}
    if inference.id is not None:
        document["id"] = str(inference.id)
    if answer.warnings:
        document["parameters"] = {"warnings": " ".join(answer.warnings)}
    text, binary = [f'{json.dumps(document)[:-1]}, "outputs": ['], []
    for at, (name, is_binary) in enumerate(inference.outputs.items()):
        values = answer.fields[name]
        datatype, flat = _datatype(values), values.ravel()
        parts = [flat[start : start + _PIECE] for start in range(0, len(flat), _PIECE)]
        output = json.dumps({"name": name, "datatype": datatype, "shape": values.shape})
        text.append(", " * bool(at) + output[:-1])
        if is_binary:
            binary += (own := [_as_bytes(part, datatype) for part in parts])
            text.append(f', "parameters": {{"binary_data_size": {sum(map(len, own))}}}}}')
        else:
            lists = (json.dumps(_as_list(part, datatype))[1:-1] for part in parts)
            text += [', "data": [', *(", " * bool(n) + each for n, each in enumerate(lists)), "]}"]
    text.append("]}")
    return [text.pop(0).encode() for _ in range(len(text))], binary


def _tensor(
    tensor: Mapping[str, Any], binary: memoryview, layout: TensorLayout, own: RequestInput
) -> Array:
    shape, datatype = tensor.get("shape"), tensor.get("datatype")
    is_shape = isinstance(shape, list) and len(shape) <= _MOST_AXES
    if not (is_shape and shape and all(type(size) is int and size >= 0 for size in shape)):
        raise _bad(f"The shape {show(shape)} is not a list of sizes, with the rows first.")
    check_row_count(shape[0])
    if datatype not in ("BYTES", *_NUMBERS):
        raise _bad(f"The datatype {show(datatype)} is none of BYTES, {', '.join(_NUMBERS)}.")
    if datatype == layout.datatype == "BYTES" and datatype not in own.datatypes:  # a table's cells
        is_right = len(shape) == len(layout.shape)
    elif datatype == "BYTES" and (own.takes_files or layout.datatype == "BYTES"):
        is_right = shape[1:] in ([], [1]) or (shape[1:] == [2] and not own.takes_files)
        shape = shape[:1] if own.takes_files and is_right else shape
    else:
        is_right = datatype in own.datatypes and len(shape) == len(layout.shape)
    if not is_right:
        raise _bad(
            f"This model takes {layout.datatype} of shape {list(layout.shape)}, with the rows "
            f"first, and not {datatype} of {show(shape)}."
        )
    size = _parameters(tensor).get("binary_data_size")
    if (size or 0) != len(binary):
        raise _bad(
            f"{len(binary):,} bytes follow the JSON, and binary_data_size is {show(size)}. Correct "
            f"it, or the header {HEADER_LENGTH}."
        )
    try:
        values = (
            _of_list(tensor["data"], datatype)
            if size is None
            else _of_bytes(binary, datatype, layout)
        )
    except (KeyError, ValueError, TypeError, ArithmeticError) as error:
        raise _bad(f"The input's data is missing, or is not all of datatype {datatype}.") from error
    if values.size != math.prod(shape) or not values.size:
        raise _bad(f"The input has {values.size:,} values, which do not fill {show(shape)}.")
    return values.reshape(shape)


def _of_list(data: Any, datatype: str) -> Array:
    """It may be flat or nested. A cast would turn 1.5 into 1, and "7" into 7."""
    values = np.array(data, object).ravel()
    kind = "U" if datatype == "BYTES" else np.dtype(_NUMBERS[datatype]).kind
    allowed: dict[str, set[type]] = {"U": {str}, "b": {bool}, "f": {int, float}}
    if not set(map(type, values)) <= allowed.get(kind, {int}):
        raise TypeError
    with np.errstate(over="ignore"):  # an infinity is refused with its row
        return values if kind == "U" else np.array(values.tolist(), _NUMBERS[datatype])


def _of_bytes(binary: memoryview, datatype: str, layout: TensorLayout) -> Array:
    if datatype != "BYTES":
        return np.frombuffer(binary, _NUMBERS[datatype])
    elements, end = [], 0
    while end < len(binary):
        start = end + _PREFIX
        if (end := start + int.from_bytes(binary[end:start], "little")) > len(binary):
            raise ValueError
        elements.append(bytes(binary[start:end]))
        if len(elements) > max(2, layout.shape[-1]) * MOST_ROWS:  # more than any shape has room for
            break
    return np.array(elements, object)


def _as_list(values: Array, datatype: str) -> list[Any]:
    """A tensor has no null, so a missing text is an empty one."""
    cells: list[Any] = values.ravel().tolist()
    if datatype == "BYTES":
        return [cell or "" for cell in cells]
    return [cell if math.isfinite(cell) else None for cell in cells]


def _as_bytes(values: Array, datatype: str) -> bytes:
    if datatype != "BYTES":
        return values.astype(_NUMBERS[datatype]).tobytes()
    texts = (text.encode() for text in _as_list(values, datatype))
    return b"".join(len(text).to_bytes(_PREFIX, "little") + text for text in texts)


def _datatype(values: Array) -> str:
    return _OF_KIND.get(values.dtype.kind, "BYTES")


def _parameters(owner: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = owner.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise _bad(f'"parameters" must be an object, not {show(parameters)}.')
    for name in ("classification", "shared_memory_region"):  # ignoring these would mislead
        if parameters.get(name):
            raise _bad(f"This server does not have the extension for {name!r}. Leave it out.")
    return parameters


def _bad(message: str) -> Refusal:
    return Refusal(400, message)
