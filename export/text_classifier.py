"""A Transformers classifier, from the hub or from a folder that save_pretrained wrote.

The same at a shell: edgeuq export MODEL -o text.edgeuq
"""

import sys

import edgeuq
from edgeuq.export import export

DEFAULT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

result = export(sys.argv[1] if sys.argv[1:] else DEFAULT, "text.edgeuq", force=True)
scores = edgeuq.load(result.path).score(["a fine film", "not bad, not good"], method="mc")
print(scores.prediction, scores.uncertainty)
