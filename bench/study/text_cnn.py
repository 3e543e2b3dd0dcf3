"""The CNN of Zhang et al. (2019), trained from GloVe vectors."""

import copy
import re
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from text_data import Split, read_table, split_file
from torch import nn

MAX_WORDS = 256
WORD = r"[a-z0-9]+|[^\sa-z0-9]"
_VOCABULARY_SIZE, _BATCH, _PATIENCE = 30_000, 32, 2
_PAD, _UNKNOWN = 0, 1


class WordCNN(nn.Module):
    def __init__(self, vectors: torch.Tensor, classes: int) -> None:
        super().__init__()
        self.vectors = nn.Embedding.from_pretrained(vectors, freeze=False, padding_idx=_PAD)
        self.filters = nn.ModuleList(nn.Conv1d(vectors.shape[1], 100, size) for size in (3, 4, 5))
        self.dropout = nn.Dropout(0.3)
        self.classes = nn.Linear(300, classes)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        words, present = self.vectors(ids).transpose(1, 2), (ids != _PAD).unsqueeze(1)
        # One window starts at each word and none in the padding, which then changes nothing.
        found = [
            each(nn.functional.pad(words, (0, each.kernel_size[0] - 1))) for each in self.filters
        ]
        pooled = torch.cat([(each * present).max(2).values for each in found], 1)
        return self.classes(self.dropout(pooled.relu()))


def train_cnn(data: Path, train: Split, validation: Split, epochs: int) -> tuple[WordCNN, dict]:
    """The epoch with the best validation accuracy, and what `export` needs to know about it."""
    torch.manual_seed(0)
    counts = Counter(word for text in train.texts for word in _words(text))
    common = [word for word, count in counts.most_common(_VOCABULARY_SIZE) if count > 1]
    vocabulary, labels = ["<pad>", "<unk>", *common], np.unique(train.labels)
    model = WordCNN(_starting_vectors(data, vocabulary), len(labels))
    optimiser = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    batches, held_out = (_batches(each, vocabulary, labels) for each in (train, validation))

    best, best_epoch, most_right = model, 0, -1
    for epoch in range(epochs):
        model.train()
        for at in torch.randperm(len(batches)):
            ids, classes = batches[at]
            nn.functional.cross_entropy(model(ids), classes).backward()
            optimiser.step()
            optimiser.zero_grad()
        model.eval()
        with torch.no_grad():
            right = sum(int((model(ids).argmax(1) == classes).sum()) for ids, classes in held_out)
        print(f"epoch {epoch + 1}: validation accuracy {right / len(validation.texts):.3f}")
        if right > most_right:
            best, best_epoch, most_right = copy.deepcopy(model), epoch, right
        elif epoch - best_epoch >= _PATIENCE:
            break
    words = {"vocabulary": vocabulary, "lowercase": True, "pattern": WORD, "max_tokens": MAX_WORDS}
    return best, {"preprocess": words, "labels": labels.tolist()}


def _words(text: str) -> list[str]:
    return re.findall(WORD, text.lower())[:MAX_WORDS]


def _starting_vectors(data: Path, vocabulary: list[str]) -> torch.Tensor:
    glove = {
        row[0]: row[1:] for row in read_table(split_file(data, "glove_twitter_25d", "vectors"))
    }
    vectors = 0.25 * torch.randn(len(vocabulary), 25)
    for at, word in enumerate(vocabulary):
        if word in glove:
            vectors[at] = torch.tensor([float(value) for value in glove[word]])
    vectors[_PAD] = 0
    return vectors


def _batches(split: Split, vocabulary: list[str], labels: np.ndarray) -> list[tuple]:
    index = {word: at for at, word in enumerate(vocabulary)}
    rows = [
        torch.tensor([index.get(word, _UNKNOWN) for word in _words(text)] or [_PAD])
        for text in split.texts
    ]
    classes = torch.tensor(np.searchsorted(labels, split.labels))
    # Rows of similar length share a batch, which saves most of the padding.
    pools = torch.arange(len(rows)).split(20 * _BATCH)
    lengths = torch.tensor([len(row) for row in rows])
    return [
        (nn.utils.rnn.pad_sequence([rows[at] for at in batch], True), classes[batch])
        for pool in pools
        for batch in pool[lengths[pool].argsort(stable=True)].split(_BATCH)
    ]
