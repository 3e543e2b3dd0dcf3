"""Which of a tokenizer's tokens are signs of a text that it was not made for."""

from typing import Any

import numpy as np

from edgeuq.arrays import Array

_WORD_STARTS = ("\u0120", "\u2581")  # a space, as byte-level BPE and SentencePiece write it
_UNKNOWN = ("[UNK]", "<unk>")  # a Unigram model does not name its own


def token_kinds(tokenizer: Any, pad_id: int) -> Array:
    """For `TokenShares`: the unknown token, and the pieces that go on a split word."""
    vocabulary: dict[str, int] = tokenizer.get_vocab()
    tokens, ids = np.array(list(vocabulary), object), np.array(list(vocabulary.values()), np.int64)
    kinds = np.zeros((ids.max(initial=0) + 2, 3), bool)
    kinds[ids, 0] = True
    kinds[ids, 2] = _continuing(tokens, tokenizer.model)
    kinds[[at for at, each in tokenizer.get_added_tokens_decoder().items() if each.special]] = False
    for name in (getattr(tokenizer.model, "unk_token", None), *_UNKNOWN):
        if name in vocabulary:
            kinds[vocabulary[name]] = True, True, False
    kinds[min(pad_id, len(kinds) - 1)] = False  # or a row's shares would depend on its batch
    return kinds


def _continuing(tokens: Array, model: Any) -> list[bool] | bool:
    if prefix := getattr(model, "continuing_subword_prefix", None):
        return [token.startswith(prefix) for token in tokens]
    if suffix := getattr(model, "end_of_word_suffix", None):
        return [not token.endswith(suffix) for token in tokens]
    if any(token.startswith(_WORD_STARTS) for token in tokens):
        return [token[:1].isalpha() and not token.startswith(_WORD_STARTS) for token in tokens]
    return False  # whole words, or single letters
