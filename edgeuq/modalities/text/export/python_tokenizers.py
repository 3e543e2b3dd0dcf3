"""Tokenizers that Transformers has only in Python, rebuilt to run without it.

What is rebuilt here is only a candidate: the check on raw texts decides.
"""

import re
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from edgeuq.errors import EdgeuqError
from edgeuq.spelling import option

_FIRST, _SECOND = -1, -2  # stand for the two texts, in the frame of special tokens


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
