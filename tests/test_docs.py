"""The manual's examples run as they are written, with tiny models in place of the real ones."""

import dataclasses
import json
import re
import runpy
import shutil
from pathlib import Path

import click
import numpy as np
import pytest
import torch

import edgeuq
from edgeuq.bundle import open_bundle, update_bundle
from edgeuq.cli import main
from tests.blobs import blobs, leaning_texts, sentences
from tests.hurrying import hurry_exits
from tests.manual import PAGES, ROOT, anchors, blocks, commands
from tests.models import mlp

RELEASED = ROOT / "tests/released/format-1"
# These need a download, the real data, a cluster, a port or a GPU, so they are only parsed.
ELSEWHERE = re.compile(r"distilbert/|MODEL|DATA/|sst2-test|export/web|\bray\b|cuda|^serve |triton")
# test_tutorials.py runs the tutorials, with their own models. The reference has only signatures.
WITH_EXAMPLES = [p for p in PAGES if p.parent.name != "tutorials" and p.name != "reference.md"]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def without_fits(manifest):
    heads = {name: manifest.heads[name] for name in ("softmax", "mc")}
    return dataclasses.replace(manifest, heads=heads, parts=(), early_exit=None)


def lay_out_texts():
    for name in ("sst2", "fp32", "int8"):
        bundle = open_bundle(RELEASED / "text.edgeuq")
        update_bundle(bundle, {}, without_fits, output=Path(f"{name}.edgeuq"))
    model = edgeuq.load("sst2.edgeuq")
    sizes = {"train": 300, "validation": 600, "labelled": 100, "test": 40, "new": 5, "rows": 5}
    for seed, (name, rows) in enumerate(sizes.items(), 10):
        texts = leaning_texts(rows, seed)[0]
        groups = (str(at // 2) for at in range(rows))
        lines = map(",".join, zip(texts, model.score(texts).prediction, groups, strict=True))
        Path(f"{name}.csv").write_text("\n".join(["text,label,recording", *lines]))
    Path("other.csv").write_text("\n".join(["text", *sentences([30] * 30)]))
    shutil.copy(RELEASED / "text-results.json", "board.json")


def lay_out_numbers():
    for name, outputs, width in (("a", 3, 8), ("b", 3, 9), ("c", 3, 10), ("model", 1, 8)):
        torch.save(mlp(outputs, width=width), f"{name}.pt")
    Path("scaling.json").write_text(json.dumps({"target_mean": 1, "target_std": 2}))
    for seed, name in enumerate(("train", "validation", "test", "new")):
        table = np.column_stack(blobs(100, seed))
        np.savetxt(f"{name}.csv", table, "%f", ",", header="p,q,r,s,target", comments="")


@each_page
def test_commands_parse(page):
    shell = (block for language, block in blocks(page.read_text()) if language == "sh")
    for arguments in commands("".join(shell)):
        command = main
        while isinstance(command, click.Group):
            command = command.commands[arguments.pop(0)]
        assert command.make_context("edgeuq", arguments).args == []


def examples(page):
    """Each Python block and each command, and whether its model takes numbers."""
    for language, block in blocks(page.read_text()):
        if language == "python" and not ELSEWHERE.search(block):
            yield block, False
        elif language == "sh":
            runnable = (c for c in commands(block) if not ELSEWHERE.search(" ".join(c)))
            yield from ((command, ".pt" in block) for command in runnable)


@pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in WITH_EXAMPLES if any(examples(p))], ids=lambda p: p.name
)
def test_examples_run(page, run_cli, tmp_path, monkeypatch, hurried):
    hurry_exits(monkeypatch)
    names = {"module": mlp(outputs=2), "x": torch.zeros(2, 4)}
    for example, takes_numbers in examples(page):
        (folder := tmp_path / ("numbers" if takes_numbers else "texts")).mkdir(exist_ok=True)
        monkeypatch.chdir(folder)
        monkeypatch.setenv("EDGEUQ_BUNDLE", "" if takes_numbers else "sst2.edgeuq")
        if not any(folder.iterdir()):
            lay_out_numbers() if takes_numbers else lay_out_texts()
        if isinstance(example, str):
            exec(compile(example, page.name, "exec"), names)
        else:
            done = run_cli(*example)
            assert done.exit_code == 0, (example, done.stderr)


def test_the_reference_is_current():
    written = runpy.run_path(str(ROOT / "docs/write_reference.py"))["reference"]()
    assert written == (ROOT / "docs/reference.md").read_text(), (
        "Run: python docs/write_reference.py"
    )


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
