"""What the training scripts share. Nothing in it is particular to edgeuq."""

import shutil
from pathlib import Path

import torch


def empty_folder(name):
    """demo/NAME in this checkout, without what an earlier run left there."""
    folder = Path(__file__).resolve().parent.parent / "demo" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def train(model, logits, labels, epochs, rate=0.01, class_weights=None):
    """`logits` gives the model's outputs for the rows at some positions."""
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(labels)).split(50)]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=len(batches))
    model.train()
    for rows in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits(rows), labels[rows], class_weights).backward()
        optimizer.step()
        schedule.step()
    model.eval()
