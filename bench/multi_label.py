"""A multi-label model on GoEmotions: parity, calibration, sets against MAPIE, and its measures.

python bench/finetune.py DATA/goemotions/train.csv.gz -o minilm-goemotions --epochs 1 --rows 16000
python bench/multi_label.py DATA minilm-goemotions
"""

import argparse
import pickle
from pathlib import Path

import numpy as np
import torch
import transformers
from mapie.risk_control import MultiLabelClassificationController

import edgeuq
from edgeuq.bench import evaluate
from edgeuq.bundle import open_bundle
from edgeuq.calibration import calibrate
from edgeuq.export import export
from edgeuq.runtime.inputs import read_given, read_truth
from edgeuq.uncertainty.metrics import auroc

COVERAGE, PARITY_ROWS, GRID_STEP = 0.9, 500, 0.001


def parity(source: Path, texts: list[str], found: np.ndarray) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source).eval()
    with torch.no_grad():
        each = (tokenizer(text, truncation=True, return_tensors="pt") for text in texts)
        expected = torch.cat([model(**encoded).logits for encoded in each]).sigmoid()
    return float(np.abs(found - expected.numpy()).max())


def thresholds(scores: edgeuq.Scores, truth: np.ndarray) -> tuple[float, float]:
    """The least probability in a set of the calibration rows, and MAPIE's threshold for them."""
    rows = np.flatnonzero(truth.any(axis=1))
    chances = scores.probabilities[rows]
    reference = MultiLabelClassificationController(
        predict_function=lambda at: chances[at[:, 0]],
        target_level=COVERAGE,
        predict_params=np.arange(0, 0.2, GRID_STEP),
    ).calibrate(np.arange(len(rows))[:, None], truth[rows].astype(int))
    return chances[scores.set[rows]].min(), reference.best_predict_param.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    arguments = parser.parse_args()

    bundle, cache = (arguments.model.with_suffix(end) for end in (".edgeuq", ".encoded"))
    if not bundle.exists():
        export(arguments.model, bundle)
    manifest = open_bundle(bundle).manifest
    files = (arguments.data / "goemotions" / f"{name}.csv" for name in ("validation", "test"))
    known, test = (read_given(file, manifest, None) for file in files)
    known_truth, truth = read_truth(known, manifest), read_truth(test, manifest)
    if not cache.exists():
        cache.write_bytes(
            pickle.dumps([edgeuq.load(bundle).encode(r.inputs) for r in (known, test)])
        )
    encoded_known, encoded_test = pickle.loads(cache.read_bytes())

    raw = edgeuq.load(bundle).score(encoded_test, raw=True)
    error = parity(arguments.model, test.inputs[:PARITY_ROWS], raw.probabilities[:PARITY_ROWS])
    print(f"Largest difference from PyTorch's sigmoid on {PARITY_ROWS} test rows: {error:.1e}")
    for calibrator in (None, "bias", "auto"):
        scores = raw
        if calibrator:
            calibrate((encoded_known, known.labels), bundle, calibrator=calibrator)
            scores = edgeuq.load(bundle).score(encoded_test, coverage=COVERAGE)
        figures = evaluate(scores, test.labels, measures=[]).metrics
        print(calibrator or "raw", *(f"{n} {e.value:.4f}" for n, e in figures.items()), sep=", ")
    print("Changed predictions:", int((scores.prediction != raw.prediction).sum()))
    model = edgeuq.load(bundle)
    ours, theirs = thresholds(model.score(encoded_known, coverage=COVERAGE), known_truth)
    print(f"Threshold {ours:.4f}; MAPIE's, in steps of {GRID_STEP}: {theirs:.4f}")
    for name, rows, labels in (
        ("validation", encoded_known, known_truth),
        ("test", encoded_test, truth),
    ):
        scores = model.score(rows, method="mc")
        measures = {measure: getattr(scores, measure) for measure in scores.measures}
        measures["least sure label"] = -np.abs(scores.probabilities - 0.5).min(axis=1)
        wrong = (scores.prediction != labels).any(axis=1)
        print(
            f"Error AUROC, {name}",
            *(f"{n} {auroc(v, wrong):.3f}" for n, v in measures.items()),
            sep=", ",
        )


if __name__ == "__main__":
    main()
