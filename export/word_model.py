"""An LSTM or CNN over word vectors, with a vocabulary of its own."""

from torch import nn

import edgeuq
from edgeuq.export import export

VOCABULARY = ["<pad>", "<unk>", "a", "fine", "dull", "film"]


class Reader(nn.Module):
    """Stands in for your trained model."""

    def __init__(self):
        super().__init__()
        self.vectors = nn.Embedding(len(VOCABULARY), 16)
        self.lstm = nn.LSTM(16, 16, batch_first=True)
        self.dropout = nn.Dropout(0.3)
        self.classes = nn.Linear(16, 2)

    def forward(self, ids):
        _, (hidden, _) = self.lstm(self.vectors(ids))
        return self.classes(self.dropout(hidden[-1]))


# `pattern` matches one word. Add "pad_to": N if training padded every text to N words.
preprocess = {"vocabulary": VOCABULARY, "lowercase": True, "pattern": r"\w+"}
result = export(Reader(), "words.edgeuq", force=True, preprocess=preprocess, labels=["bad", "good"])
scores = edgeuq.load(result.path).score(["A fine film!", "Dull."], method="mc")
print(scores.prediction, scores.uncertainty)
