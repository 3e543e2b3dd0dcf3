"""`--preprocess`: what the user's own code did around the model."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from edgeuq.bundle import ImageSettings
from edgeuq.bundle.decoding import decode
from edgeuq.errors import EdgeuqError, first_line
from edgeuq.export.tokenizer_files import LoadedTokenizer

PreprocessArgument = str | os.PathLike[str] | Mapping[str, Any] | None

_KEYS = {
    "text": {"vocabulary", "unknown", "padding", "lowercase", "pattern", "max_tokens", "pad_to"},
    "numbers": {"features", "mean", "std"},
    "image": {"size", "resize", "resample", "channels", "scale", "mean", "std"},
}
_TARGET_KEYS = {"target_mean", "target_std"}
_FILTERS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")


@dataclass(frozen=True, kw_only=True)
class Declared:
    """The keys of the file; docs/export.md explains each."""

    features: tuple[str, ...] | None = None
    mean: float | tuple[float, ...] | None = None
    std: float | tuple[float, ...] | None = None
    target_mean: float | None = None
    target_std: float | None = None

    vocabulary: tuple[str, ...] | dict[str, int] | None = None
    unknown: str | None = None
    padding: str | None = None
    lowercase: bool | None = None
    pattern: str | None = None
    max_tokens: int | None = None
    pad_to: int | None = None

    size: int | tuple[int, int] | None = None
    resize: int | tuple[int, int] | None = None
    resample: str | None = None
    channels: int | None = None
    scale: float | None = None

    def refuse_unused(self, kind: str) -> None:
        given = {name for name, value in dataclasses.asdict(self).items() if value is not None}
        if unused := sorted(given - _KEYS[kind] - _TARGET_KEYS):
            raise _fault(
                f"has {', '.join(unused)}, which a model of {kind} has no use for",
                f"Its keys are {', '.join(sorted(_KEYS[kind] | _TARGET_KEYS))}",
            )

    def scaling(self, width: int, unit: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """A mean and a standard deviation for each of `width` columns or channels, or neither."""
        if self.mean is None and self.std is None:
            return (), ()
        mean = np.atleast_1d(0.0 if self.mean is None else self.mean)
        std = np.atleast_1d(1.0 if self.std is None else self.std)
        if not {len(mean), len(std)} <= {1, width}:
            raise _fault(f"needs a mean and a std for each of the {width} {unit}", "Correct them")
        if (std <= 0).any():
            raise _fault("has a std that is not positive", "Give 1 for a constant column")
        return tuple(np.resize(mean, width).tolist()), tuple(np.resize(std, width).tolist())


def read_declared(argument: PreprocessArgument) -> Declared:
    if argument is None:
        return Declared()
    name = "preprocess" if isinstance(argument, Mapping) else argument
    try:
        if isinstance(argument, Mapping):  # it may hold arrays, straight from a scaler
            text = json.dumps(dict(argument), default=lambda array: array.tolist())
        else:
            text = Path(argument).read_text(encoding="utf-8-sig")
        declared = decode(Declared, json.loads(text))
    except (OSError, ValueError, AttributeError) as error:
        raise EdgeuqError(
            f"Cannot read {name}: {first_line(error)}. See --preprocess in docs/export.md."
        ) from error
    sizes = [declared.max_tokens, declared.pad_to, declared.target_std, declared.scale]
    sizes += [declared.channels]
    sizes += [min(n) if isinstance(n, tuple) else n for n in (declared.size, declared.resize)]
    if any(size is not None and size <= 0 for size in sizes):
        raise _fault("has a size, length or scale that is not positive", "Correct it")
    if declared.features and len(set(declared.features)) < len(declared.features):
        raise _fault("names a feature twice", "Give each column once, in the model's order")
    return declared


def word_tokenizer(declared: Declared) -> LoadedTokenizer:
    words = declared.vocabulary or {}
    ids = dict(words) if isinstance(words, dict) else {word: i for i, word in enumerate(words)}
    if not all(0 <= each < 2**31 for each in ids.values()):
        raise _fault("gives a word an id that is negative or too large", "Give its embedding's row")
    unknown = _special(declared.unknown, ("<unk>", "[UNK]", "<UNK>", "<oov>", "<OOV>"), ids)
    if unknown is None:
        raise _fault("has no entry for unknown words", 'Name it, as in "unknown": "<unk>"')
    padding = _special(declared.padding, ("<pad>", "[PAD]", "<PAD>"), ids)
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token=unknown))
    if declared.lowercase:
        tokenizer.normalizer = normalizers.Lowercase()
    try:
        word = Regex(declared.pattern or r"\S+")
    except Exception as error:
        raise _fault(f"has a bad pattern ({first_line(error)})", "Correct it") from error
    tokenizer.pre_tokenizer = pre_tokenizers.Split(word, "removed", invert=True)
    pad_id = None if padding is None else ids[padding]
    return LoadedTokenizer(tokenizer=tokenizer, pad_id=pad_id, max_tokens=None, has_segments=False)


def _special(named: str | None, usual: tuple[str, ...], ids: dict[str, int]) -> str | None:
    if named is not None and named not in ids:
        raise _fault(f"names the entry {named!r}, which is not in its vocabulary", "Correct it")
    return named if named is not None else next((word for word in usual if word in ids), None)


def image_settings(declared: Declared, default_channels: int) -> ImageSettings:
    assert declared.size is not None
    channels = declared.channels or default_channels
    resample = (declared.resample or "bilinear").lower()
    if channels not in (1, 3) or resample not in _FILTERS:
        raise _fault("needs 1 or 3 channels and a known resample", f"Use {', '.join(_FILTERS)}")
    mean, std = declared.scaling(channels, "channels")
    return ImageSettings(
        size=(declared.size, declared.size) if isinstance(declared.size, int) else declared.size,
        resize_shortest=declared.resize if isinstance(declared.resize, int) else None,
        resize_to=declared.resize if isinstance(declared.resize, tuple) else None,
        resample=resample,
        channels=channels,
        scale=declared.scale or 1 / 255,
        mean=mean or (0.0,),
        std=std or (1.0,),
    )


def _fault(cause: str, remedy: str) -> EdgeuqError:
    return EdgeuqError(f"--preprocess {cause}. {remedy}.")
