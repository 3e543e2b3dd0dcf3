"""A cross-encoder, which reads two texts and gives one logit.

The same at a shell: edgeuq export MODEL --output-kind logits --labels unrelated,relevant
"""

import sys

import edgeuq
from edgeuq.export import export

result = export(
    sys.argv[1] if sys.argv[1:] else "cross-encoder/ms-marco-MiniLM-L6-v2",
    "pairs.edgeuq",
    force=True,
    output_kind="logits",  # one output could also be a value to predict
    labels=["unrelated", "relevant"],
)
question = "At what temperature does water boil?"
pairs = [(question, "Water boils at 100 degrees Celsius."), (question, "Owls hunt at night.")]
scores = edgeuq.load(result.path).score(pairs, method="mc")
print(scores.prediction, scores.uncertainty)
