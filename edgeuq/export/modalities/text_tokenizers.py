"""A model's tokenizer, in a form that runs without Transformers, and its limit on tokens."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from edgeuq.errors import EdgeuqError, first_line
from edgeuq.export.assumptions import Assumption
from edgeuq.export.preprocess_file import preprocess_fault, require_positive
from edgeuq.export.sources.files import find_file, is_hub_id, read_json
from edgeuq.export.sources.libraries import explained, quiet_transformers
from edgeuq.export.sources.pretrained import has_config
from edgeuq.spelling import option

_NO_LIMIT = 10**9  # Transformers writes 1e30 for none

_FIRST, _SECOND = -1, -2  # stand for the two texts, in the frame of special tokens


@dataclass(frozen=True, kw_only=True)
class LoadedTokenizer:
    tokenizer: Tokenizer  # with truncation and padding off
    pad_id: int | None
    max_tokens: int | None  # the tokenizer's own limit, where it states one
    # Whether its models are given segment ids. GPT-2 accepts them, but is not trained with them.
    has_segments: bool
    own: Any = None  # the Transformers tokenizer that it must equal
    truncation_side: Literal["right", "left"] = "right"
    assumed: tuple[Assumption, ...] = ()


def load_tokenizer(name: str, *, lowercase: bool = False) -> LoadedTokenizer:
    """`name` is a hub id, a folder, a tokenizer.json or a BERT-style vocab.txt."""
    path = Path(name).expanduser()
    if not path.exists() and not is_hub_id(name):
        raise EdgeuqError(f"The tokenizer {name} does not exist. {_tokenizer_remedy()}")
    with (
        quiet_transformers(),
        explained(f"Cannot load a tokenizer from {name}", _tokenizer_remedy()),
    ):
        found, assumed = _read_tokenizer(path) if path.exists() else _pretrained_tokenizer(name)
        backend = getattr(found, "backend_tokenizer", None) or rebuild(found)
        if lowercase:
            steps = [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
            backend.normalizer = normalizers.Sequence(steps)
        stored = json.loads(backend.to_str())
        if found.split_special_tokens:  # a setting that tokenizer.json has no place for
            stored["added_tokens"] = [t for t in stored["added_tokens"] if not t["special"]]
        tokenizer = Tokenizer.from_str(json.dumps(stored))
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
        own=found,
        truncation_side=found.truncation_side,
        assumed=assumed,
    )


def _read_tokenizer(path: Path) -> tuple[Any, tuple[Assumption, ...]]:
    """The configs beside a file have a say, as they do in Transformers: on letter case, for one."""
    folder = path if path.is_dir() else path.parent
    files = [file for name in ("tokenizer.json", "vocab.txt") if (file := folder / name).is_file()]
    has_settings = (folder / "tokenizer_config.json").is_file()
    if path.name == "tokenizer.json" and _is_only_in_python(_declared_class(str(folder))[1]):
        return _whole_tokenizer(path), ()  # the user vouches for it
    speaks_for_path = path.is_dir() or (
        files[:1] == [path] and (has_settings or path.suffix == ".txt")
    )
    if speaks_for_path and (has_settings or has_config(folder)):
        return _pretrained_tokenizer(str(folder))
    if path.is_dir() and not files:
        raise _no_tokenizer(str(path))
    file = files[0] if path.is_dir() else path
    if file.suffix != ".txt":
        return _whole_tokenizer(file), ()
    found = _wordpiece_tokenizer(file)
    case = "in lower case" if found.do_lower_case else "keeping their case"
    what = f"{file.name} is a BERT vocabulary, and texts are split as BERT does, {case}"
    return found, (Assumption(what, "--tokenizer", "FOLDER"),)


def _pretrained_tokenizer(location: str) -> tuple[Any, tuple[Assumption, ...]]:
    """Of the class that the configs name. AutoTokenizer might put another in its place."""
    import transformers

    name, its_class = _declared_class(location)
    if name and its_class is None:
        if find_file(location, "tokenizer.json") is None:
            raise only_in_python(name)
        what = f"tokenizer.json does all that the class {name} does"
        found = transformers.PreTrainedTokenizerFast.from_pretrained(location)
        return found, (Assumption(what, "--tokenizer"),)
    loader = its_class if _is_only_in_python(its_class) else transformers.AutoTokenizer
    return loader.from_pretrained(location, trust_remote_code=False), ()


def _declared_class(location: str) -> tuple[str | None, Any]:
    """The name that the configs give, and the class of Transformers that has it."""
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    configs = (read_json(location, file) for file in ("tokenizer_config.json", "config.json"))
    name = next(filter(None, (each.get("tokenizer_class") for each in configs)), None)
    return name, name and tokenizer_class_from_name(name)


def _is_only_in_python(its_class: Any) -> bool:
    return any(base.__name__ == "PythonBackend" for base in getattr(its_class, "__mro__", ())[1:])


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
            f"{file} is not a BERT vocabulary: it lacks [UNK], [CLS] or [SEP]. Give a word "
            f"vocabulary of your own with {option('--preprocess', 'FILE.json')}."
        )
    is_cased = any(word != word.lower() for word in words if not word.startswith(("[", "<")))
    vocabulary = {word: index for index, word in enumerate(words)}
    return BertTokenizer(vocab=vocabulary, do_lower_case=not is_cased)


def _no_tokenizer(name: str) -> EdgeuqError:
    return EdgeuqError(f"{name} has no tokenizer files. {_tokenizer_remedy()}")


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


@dataclass(frozen=True, kw_only=True)
class TextKeys:
    """Of --preprocess."""

    vocabulary: tuple[str, ...] | dict[str, int] | None = None
    unknown: str | None = None
    padding: str | None = None
    lowercase: bool | None = None
    pattern: str | None = None
    max_tokens: int | None = None
    pad_to: int | None = None

    def __post_init__(self) -> None:
        require_positive(self.max_tokens, self.pad_to)


def word_tokenizer(declared: TextKeys) -> LoadedTokenizer:
    words = declared.vocabulary or {}
    ids = dict(words) if isinstance(words, dict) else {word: i for i, word in enumerate(words)}
    if not all(0 <= each < 2**31 for each in ids.values()):
        raise preprocess_fault(
            "gives a word an id that is negative or too large", "Give its embedding's row"
        )
    unknown = _special(declared.unknown, ("<unk>", "[UNK]", "<UNK>", "<oov>", "<OOV>"), ids)
    if unknown is None:
        raise preprocess_fault(
            "has no entry for unknown words", 'Name it, as in "unknown": "<unk>"'
        )
    padding = _special(declared.padding, ("<pad>", "[PAD]", "<PAD>"), ids)
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token=unknown))
    if declared.lowercase:
        tokenizer.normalizer = normalizers.Lowercase()
    try:
        word = Regex(declared.pattern or r"\S+")
    except Exception as error:
        raise preprocess_fault(f"has a bad pattern ({first_line(error)})", "Correct it") from error
    tokenizer.pre_tokenizer = pre_tokenizers.Split(word, "removed", invert=True)
    pad_id = None if padding is None else ids[padding]
    guesses = {
        '"pattern"': declared.pattern is None and "a word is whatever lies between spaces",
        '"lowercase"': declared.lowercase is None and "texts keep their letter case",
    }
    assumed = tuple(Assumption(what, keys=key) for key, what in guesses.items() if what)
    return LoadedTokenizer(
        tokenizer=tokenizer, pad_id=pad_id, max_tokens=None, has_segments=False, assumed=assumed
    )


def _special(named: str | None, usual: tuple[str, ...], ids: dict[str, int]) -> str | None:
    if named is not None and named not in ids:
        raise preprocess_fault(
            f"names the entry {named!r}, which is not in its vocabulary", "Correct it"
        )
    return named if named is not None else next((word for word in usual if word in ids), None)


def _tokenizer_remedy() -> str:
    return f"Add {option('--tokenizer')} with a hub id, a folder, a tokenizer.json or a vocab.txt."


def rebuild(found: Any) -> Tokenizer:
    words = getattr(found, "basic_tokenizer", None) or getattr(found, "word_tokenizer", None)
    pieces = getattr(found, "wordpiece_tokenizer", None) or getattr(
        found, "subword_tokenizer", None
    )
    steps = [type(each).__name__ for each in (words, pieces) if each is not None]
    if steps == ["BasicTokenizer", "WordpieceTokenizer"]:
        tokenizer = _word_pieces(words, pieces)
    elif hasattr(found, "all_tokens"):
        tokenizer = _symbols(found)
    else:
        uses = f" (it uses {' and '.join(steps)})" if steps else ""
        raise only_in_python(type(found).__name__ + uses)
    for _, token in sorted(found.added_tokens_decoder.items()):
        settings = {key: getattr(token, key) for key in ("single_word", "normalized", "special")}
        tokenizer.add_tokens([AddedToken(token.content, **settings)])
    tokenizer.post_processor = _frame(found)
    return tokenizer


def only_in_python(name: str) -> EdgeuqError:
    return EdgeuqError(
        f"The tokenizer {name} exists only as Python code, which a bundle cannot run, and another "
        "would give other ids. If you have a tokenizer.json that equals it, give that file with "
        f"{option('--tokenizer')}."
    )


def _word_pieces(words: Any, pieces: Any) -> Tokenizer:
    model = models.WordPiece(
        dict(pieces.vocab),
        unk_token=str(pieces.unk_token),
        max_input_chars_per_word=pieces.max_input_chars_per_word,
    )
    tokenizer = Tokenizer(model)
    cleaning = normalizers.BertNormalizer(
        handle_chinese_chars=words.tokenize_chinese_chars,
        strip_accents=words.strip_accents,
        lowercase=words.do_lower_case,
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), cleaning])
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def _symbols(found: Any) -> Tokenizer:
    """As for proteins: each entry of the vocabulary is a token wherever it occurs."""
    tokenizer = Tokenizer(models.WordLevel(found.get_vocab(), unk_token=str(found.unk_token)))
    symbols = "|".join(map(re.escape, sorted(found.all_tokens, key=len, reverse=True)))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Split(Regex(symbols), "isolated")]
    )
    return tokenizer


def _frame(found: Any) -> Any:
    names = {_FIRST: "$A", _SECOND: "$B"}

    def template(*texts: list[int]) -> list[str]:
        ids = found.build_inputs_with_special_tokens(*texts)
        segments = found.create_token_type_ids_from_sequences(*texts)
        if len(segments) != len(ids):
            segments = [0] * len(ids)
        names.update({each: found.convert_ids_to_tokens(each) for each in ids if each >= 0})
        return [f"{names[each]}:{segment}" for each, segment in zip(ids, segments, strict=True)]

    single, pair = template([_FIRST]), template([_FIRST], [_SECOND])
    tokens = [(name, each) for each, name in names.items() if each >= 0]
    return processors.TemplateProcessing(single=single, pair=pair, special_tokens=tokens)
