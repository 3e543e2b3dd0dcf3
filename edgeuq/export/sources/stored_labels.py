"""The names of the classes, where a trainer saved them in its checkpoint."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from edgeuq.export.planning.assumptions import Assumption
from edgeuq.export.sources.source import StoredLabels

_BY_NAME = ("class_to_idx", "label2id", "label_to_idx", "class_indices")
_BY_INDEX = ("idx_to_class", "id2label", "idx_to_label")
_LISTS = ("classes", "class_names", "labels", "label_names")


def stored_labels(places: Iterable[Mapping[str, Any]]) -> StoredLabels | None:
    """A mapping states the order. A list only suggests it."""
    stored = {key: value for place in places for key, value in place.items()}
    for key in (*_BY_NAME, *_BY_INDEX):
        if isinstance(found := stored.get(key), Mapping) and found:
            pairs = found.items() if key in _BY_INDEX else [(i, n) for n, i in found.items()]
            names = {str(index): name for index, name in pairs}
            if names.keys() == set(map(str, range(len(found)))):
                return StoredLabels(tuple(str(names[str(index)]) for index in range(len(found))))
    for key in _LISTS:
        found = stored.get(key)
        if isinstance(found, list | tuple) and found and all(map(_is_name, found)):
            guess = Assumption(f"the outputs are in the order of the saved {key!r}", "--labels")
            return StoredLabels(tuple(map(str, found)), (guess,))
    return None


def _is_name(value: object) -> bool:
    return isinstance(value, str | Integral)
