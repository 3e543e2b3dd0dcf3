"""Made-up rows for the tiny models."""

import numpy as np

WORDS = "a fine dull film plot cast the was is not very good bad and but it ends well long".split()
CENTRES = np.array([[1.5, 0, 0, 0], [0, 1.5, 0, 0], [0, 0, 1.5, 0]])


def blobs(rows, seed=0):
    """Three overlapping classes in four dimensions."""
    rng = np.random.default_rng(seed)
    classes = rng.integers(3, size=rows)
    return (CENTRES[classes] + rng.standard_normal((rows, 4))).astype(np.float32), classes


def sentences(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, length)) for length in lengths]


def leaning_texts(rows, seed):
    """Texts, and a class for each by how late in WORDS its words come."""
    texts = sentences(np.random.default_rng(seed).integers(5, 14, rows), seed)
    leaning = [np.mean([WORDS.index(word) for word in text.split()]) for text in texts]
    return texts, np.digitize(leaning, [8, 10])


EXAMPLE_TEXTS = sentences([1, 3, 3, 4, 9, 14, 30, 60])  # that reduced precisions are checked on
