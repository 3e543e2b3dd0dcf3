"""A Transformers model's tokenizer and image processor, in forms that run without Transformers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from edgeuq.bundle import ImageSettings
from edgeuq.errors import EdgeuqError, needs_extra
from edgeuq.export.sources.formats import is_hub_id
from edgeuq.export.sources.libraries import explained, quiet_transformers
from edgeuq.export.sources.pretrained import has_config
from edgeuq.runtime.images import prepare_image

_TOKENIZER_REMEDY = "Add --tokenizer with a hub id, a folder, a tokenizer.json or a vocab.txt."
_IMAGE_REMEDY = "Give the image size and normalisation with --preprocess FILE.json."
_NO_LIMIT = 10**9  # Transformers writes 1e30 for none
_REPRODUCED_STEPS = {"do_center_crop", "do_convert_rgb", "do_normalize", "do_rescale", "do_resize"}


@dataclass(frozen=True, kw_only=True)
class LoadedTokenizer:
    tokenizer: Tokenizer  # with truncation and padding off
    pad_id: int | None
    max_tokens: int | None  # the tokenizer's own limit, where it states one
    # Whether its models are given segment ids. GPT-2 accepts them, but is not trained with them.
    has_segments: bool


def load_tokenizer(name: str) -> LoadedTokenizer:
    """`name` is a hub id, a folder, a tokenizer.json or a BERT-style vocab.txt."""
    path = Path(name).expanduser()
    if not path.exists() and not is_hub_id(name):
        raise EdgeuqError(f"The tokenizer {name} does not exist. {_TOKENIZER_REMEDY}")
    with quiet_transformers(), explained(f"Cannot load a tokenizer from {name}", _TOKENIZER_REMEDY):
        found = _read_tokenizer(path) if path.exists() else _pretrained_tokenizer(name)
        tokenizer = Tokenizer.from_str(found.backend_tokenizer.to_str())
    # Given only a model's config, Transformers makes a tokenizer that knows no words.
    if len(tokenizer.get_vocab().keys() - found.get_added_vocab().keys()) <= 1:
        raise _no_tokenizer(name)
    saved_padding = tokenizer.padding or {}
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return LoadedTokenizer(
        tokenizer=tokenizer,
        pad_id=saved_padding.get("pad_id") if found.pad_token_id is None else found.pad_token_id,
        max_tokens=int(found.model_max_length) if found.model_max_length < _NO_LIMIT else None,
        has_segments="token_type_ids" in found.model_input_names,
    )


def _read_tokenizer(path: Path) -> Any:
    """The configs beside a file have a say, as they do in Transformers: on letter case, for one."""
    folder = path if path.is_dir() else path.parent
    files = [file for name in ("tokenizer.json", "vocab.txt") if (file := folder / name).is_file()]
    has_settings = (folder / "tokenizer_config.json").is_file()
    if path.is_dir() and (has_settings or has_config(folder)):
        return _pretrained_tokenizer(str(folder))
    if has_settings and files[:1] == [path]:
        return _pretrained_tokenizer(str(folder))
    if path.is_dir() and not files:
        raise _no_tokenizer(str(path))
    file = files[0] if path.is_dir() else path
    return _wordpiece_tokenizer(file) if file.suffix == ".txt" else _whole_tokenizer(file)


def _pretrained_tokenizer(location: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(location, trust_remote_code=False)


def _whole_tokenizer(file: Path) -> Any:
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer.from_file(str(file))
    special = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    found = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=next((token for token in special if token in ("[PAD]", "<pad>")), None),
    )
    tokenizer.no_padding()
    pair = tokenizer.encode("a", "b")
    if any(pair.type_ids) and any(pair.special_tokens_mask):
        found.model_input_names = [*found.model_input_names, "token_type_ids"]
    return found


def _wordpiece_tokenizer(file: Path) -> Any:
    from transformers import BertTokenizer

    words = file.read_text(encoding="utf-8").removesuffix("\n").split("\n")
    if not {"[UNK]", "[CLS]", "[SEP]"} <= set(words):
        raise EdgeuqError(
            f"{file} is not a BERT vocabulary: it lacks [UNK], [CLS] or [SEP]. "
            "Give a word vocabulary of your own with --preprocess FILE.json."
        )
    is_cased = any(word != word.lower() for word in words if not word.startswith(("[", "<")))
    vocabulary = {word: index for index, word in enumerate(words)}
    return BertTokenizer(vocab=vocabulary, do_lower_case=not is_cased)


def _no_tokenizer(name: str) -> EdgeuqError:
    return EdgeuqError(f"{name} has no tokenizer files. {_TOKENIZER_REMEDY}")


def token_limit(module: torch.nn.Module | None, config: Any) -> int | None:
    """The most tokens that a model takes. Either argument will do without the other."""
    layers = list(module.modules()) if module is not None else _outline(config)
    configs = [config, *(getattr(layer, "config", None) for layer in layers)]
    limits = [getattr(each, "max_position_embeddings", None) for each in configs]
    for layer in layers:
        table = getattr(layer, "position_embeddings", None)
        # RoBERTa and its kin number their positions from just after the padding index.
        if isinstance(table, torch.nn.Embedding) and table.padding_idx is not None:
            limits.append(table.num_embeddings - table.padding_idx - 1)
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def _outline(config: Any) -> list[torch.nn.Module]:
    """The layers that a config describes, without their weights."""
    if config is None:
        return []
    with quiet_transformers(), torch.device("meta"):
        from transformers import MODEL_MAPPING, AutoModel

        return [*AutoModel.from_config(config).modules()] if type(config) in MODEL_MAPPING else []


def load_image_settings(assets: str) -> ImageSettings:
    """Settings that reproduce the image processor of a hub id or folder, as checked on a trial."""
    with needs_extra("images", "Exporting an image model"):
        from PIL import Image

    failure = f"Cannot load an image processor from {assets}"
    with quiet_transformers(), explained(failure, _IMAGE_REMEDY):
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(
            assets, backend="pil", trust_remote_code=False
        )
        steps = {key for key, value in vars(processor).items() if key.startswith("do_") and value}
        unknown = sorted(steps - _REPRODUCED_STEPS)
        for settings in () if unknown else _readings(processor):
            noise = np.random.default_rng(0).integers(256, size=(301, 457, 3), dtype=np.uint8)
            trial = Image.fromarray(noise).convert("L" if settings.channels == 1 else "RGB")
            expected = processor(trial, return_tensors="np")["pixel_values"][0]
            found = prepare_image(trial, settings)
            if found.shape == expected.shape and np.allclose(found, expected, atol=1e-5):
                return settings
    step = ", ".join(unknown) or f"the way that {type(processor).__name__} resizes and scales"
    raise EdgeuqError(f"The images of {assets} need {step}, not reproduced here. {_IMAGE_REMEDY}")


def _readings(processor: Any) -> Iterator[ImageSettings]:
    """What the processor's fields may mean. The same ones are read differently by each class."""
    from PIL import Image

    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    plain = ImageSettings(
        size=(0, 0),
        resample=Image.Resampling(processor.resample).name.lower(),
        channels=1 if np.shape(mean) == (1,) else 3,
        scale=processor.rescale_factor if processor.do_rescale else 1.0,
        mean=tuple(map(float, np.atleast_1d(mean))),
        std=tuple(map(float, np.atleast_1d(std))),
    )
    size, edge = _height_and_width(processor.size), processor.size.shortest_edge
    crop = _height_and_width(processor.crop_size) if processor.do_center_crop else None
    if size:
        yield replace(plain, size=crop, resize_to=size) if crop else replace(plain, size=size)
    if edge:
        cropped = replace(plain, size=crop or (edge, edge))
        yield replace(cropped, resize_shortest=edge)
        yield replace(cropped, resize_shortest=int(edge / getattr(processor, "crop_pct", 1)))
        yield cropped


def _height_and_width(size: Any) -> tuple[int, int] | None:
    return (size.height, size.width) if size is not None and size.height and size.width else None
