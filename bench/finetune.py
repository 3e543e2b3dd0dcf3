"""Fine-tune a Transformers encoder on a `text,label` file, for the benchmarks that need one.

With a column `labels` of names joined by semicolons, the model is multi-label.

python bench/finetune.py DATA/clinc150/train.csv.gz -o minilm-clinc150
"""

import argparse
import csv
import gzip
import random
from pathlib import Path

import torch
import transformers


def read_labelled(path: Path) -> tuple[list[str], list[str] | list[list[str]]]:
    csv.field_size_limit(2**30)
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8", newline="") as stream:
        rows = list(csv.DictReader(stream))
    return [row["text"] for row in rows], [
        row["label"] if "label" in row else list(filter(None, row["labels"].split(";")))
        for row in rows
    ]


def similar_length_batches(texts: list[str], size: int, rng: random.Random) -> list[list[int]]:
    """Shuffled batches with little padding, which halves the time on a CPU."""
    order = rng.sample(range(len(texts)), len(texts))
    batches = []
    for start in range(0, len(order), size * 20):
        pool = sorted(order[start : start + size * 20], key=lambda row: len(texts[row]))
        batches += [pool[first : first + size] for first in range(0, len(pool), size)]
    rng.shuffle(batches)
    return batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--batch-rows", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, help="train on this many of the first rows")
    arguments = parser.parse_args()

    torch.manual_seed(arguments.seed)
    rng = random.Random(arguments.seed)
    texts, labels = read_labelled(arguments.train)
    is_multi_label = isinstance(labels[0], list)
    names = sorted({name for each in labels for name in each} if is_multi_label else set(labels))
    index = {name: position for position, name in enumerate(names)}
    texts, labels = texts[: arguments.rows], labels[: arguments.rows]
    if is_multi_label:
        targets = torch.tensor([[float(name in each) for name in names] for each in labels])
    else:
        targets = torch.tensor([index[name] for name in labels])
    # Saved with the tokenizer, so that an export cuts texts where training did.
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        arguments.model, model_max_length=arguments.max_tokens
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        arguments.model,
        problem_type=f"{'multi' if is_multi_label else 'single'}_label_classification",
        label2id=index,
        id2label={i: name for name, i in index.items()},
        ignore_mismatched_sizes=True,  # it may have a classifier for other labels
    ).train()

    body = list(model.base_model.parameters())
    head = [p for p in model.parameters() if all(p is not q for q in body)]
    optimiser = torch.optim.AdamW(
        [{"params": body, "lr": 1e-4}, {"params": head, "lr": 3e-3}], fused=True
    )
    epochs = (
        similar_length_batches(texts, arguments.batch_rows, rng) for _ in range(arguments.epochs)
    )
    batches = [rows for epoch in epochs for rows in epoch]
    schedule = transformers.get_linear_schedule_with_warmup(
        optimiser, len(batches) // 10, len(batches)
    )
    for step, rows in enumerate(batches):
        encoded = tokenizer(
            [texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt"
        )
        loss = model(**encoded, labels=targets[rows]).loss
        loss.backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        if step % 50 == 0:
            print(f"step {step} of {len(batches)}: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(arguments.output)
    tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
