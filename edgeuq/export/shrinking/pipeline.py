"""From a model and unlabelled rows to a smaller model that answers nearly as it does."""

import copy
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError, OptionError
from edgeuq.export.shrinking.judging import read_rows
from edgeuq.export.shrinking.pruning import (
    measure,
    prune,
    rank_units,
    share_out,
    step_of,
    work_with,
)
from edgeuq.export.shrinking.structure import Group, Structure, find_structure, sharing_weights
from edgeuq.export.shrinking.teacher import Feed, Teacher, endless_feeds
from edgeuq.export.shrinking.training import distil
from edgeuq.export.sources.libraries import explained
from edgeuq.export.tracing.torch_model import TorchModel
from edgeuq.fit.distillation import seeded
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.inputs import ShowStep
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions, Rows
from edgeuq.tables.rows import row_hashes
from edgeuq.tables.table import show_some

# In multiply-adds and not in seconds, so that a seed gives one result. On two cores, the
# distillation's take from five minutes to a quarter of an hour.
_MEASURING_WORK, _TEACHING_WORK = 1.5e12, 3e13
_MEASURING_BATCHES, _STEPS = (16, 128), (100, 2500)  # the fewest and the most
_MOST_PASSES = 60  # over the rows, most of which are altered
_SIZING_BATCHES = 8


@dataclass(frozen=True)
class Smaller:
    model: TorchModel
    factor: float  # how many times less arithmetic it does
    left_alone: str  # in words
    original: Engine
    taught: Array  # the hashes of the rows that it learnt from
    held_out: Rows


def shrink(
    source: TorchModel,
    original: Engine,
    example: Any,
    reading: ReadOptions,
    factor: float,
    seed: int,
    show: ShowStep,
) -> Smaller:
    """`original` is the source's bundle, which reads and prepares the rows."""
    show("Reading the example", None)
    rows, held_out = read_rows(example, original.bundle.manifest, reading)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = copy.deepcopy(source.module).to(device)
    for weight in model.parameters():
        weight.requires_grad_(weight.is_floating_point())
    feeds = endless_feeds(original, rows, seed, device)
    with seeded(seed), explained("Cannot train this model", f"Leave out {option('--shrink')}."):
        show("Finding what can go", None)
        batches = list(itertools.islice(feeds, _SIZING_BATCHES))
        few = {name: each[:2] for name, each in batches[0].items()}
        structure = find_structure(model, lambda each: source.predict(each, few))
        output = original.bundle.manifest.heads["softmax"].output
        masks = (i.name for i in original.bundle.manifest.inputs if i.role == "attention_mask")
        mask = next(masks, None)
        teacher = Teacher(model, source.predict, structure.last, output.kind == "logits", mask)
        layers = work_with(structure, {})
        other = max(_work(teacher, model, few) - layers, 0)
        _check_reach(structure, other, factor)
        batch_work = np.mean([_work(teacher, model, feed) for feed in batches])

        count = int(np.clip(_MEASURING_WORK / batch_work, *_MEASURING_BATCHES))
        moments = measure(teacher, structure, _shown(feeds, count, show))
        rankings = {}
        for done, group in enumerate(structure.groups):
            show("Choosing what stays", done / len(structure.groups))
            rankings[group] = rank_units(group, moments[group])
        kept = share_out(structure, rankings, (layers + other) / factor - other)
        units = {g: rankings[g].order[: kept[g]].sort().values for g in kept if kept[g] < g.units}
        prune(student := sharing_weights(model), units, moments)
        del moments

        # A batch costs the teacher's pass, and three of the student's.
        steps = _TEACHING_WORK / (batch_work * (1 + 3 / factor))
        batch_rows = np.mean([len(next(iter(feed.values()))) for feed in batches])
        steps = min(steps, _MOST_PASSES * len(rows) / batch_rows)
        compared = _compared_layers(structure, set(units))
        teaching = partial(show, "Teaching the smaller model")
        distil(student, teacher, compared, feeds, int(np.clip(steps, *_STEPS)), teaching)
        reached = (layers + other) / (work_with(structure, kept) + other)
    left_alone, taught = _left_alone(structure, other), row_hashes(rows.inputs)
    return Smaller(source.with_module(student), reached, left_alone, original, taught, held_out)


def _work(teacher: Teacher, model: nn.Module, feed: Feed) -> float:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        teacher.call(model, feed)
    return max(counter.get_total_flops() / 2, 1.0)


def _check_reach(structure: Structure, other: float, factor: float) -> None:
    flag = option("--shrink")
    if not structure.groups or not structure.last:
        raise EdgeuqError(
            f"{flag} found no heads, units or channels that it could take out. It needs a PyTorch "
            "module of Linear or Conv layers with one feeding the next, and not a traced or saved "
            "graph. Export the module itself, or leave it out."
        )
    least = work_with(
        structure, {each: min(step_of(each), each.units) for each in structure.groups}
    )
    if factor > (most := (work_with(structure, {}) + other) / (least + other)):
        raise OptionError(
            f"{option('--shrink', f'{factor:g}')} is out of reach: at its narrowest, the model "
            f"does only {math.floor(10 * most) / 10:g} times less arithmetic. Ask for less than "
            f"that. It leaves alone {_left_alone(structure, other)}."
        )


def _left_alone(structure: Structure, other: float) -> str:
    touched = {n for each in structure.groups for n in (*each.makers, *each.between, each.reader)}
    names = sorted(structure.work.keys() - touched, key=lambda name: (-structure.work[name], name))
    share = (other + sum(structure.work[n] for n in names)) / (other + work_with(structure, {}))
    layers = f", and the layers {show_some(names, 3)}" if names else ""
    return f"embeddings and the width between blocks{layers} ({share:.0%} of the arithmetic)"


def _compared_layers(structure: Structure, pruned: set[Group]) -> list[str]:
    """One for each block's output: those that read it, and still read all of it."""
    narrowed = {each.reader for each in pruned}
    readers = {each.reader for each in structure.groups}
    names = [each.makers[0] for each in structure.groups[1:] if each.makers[0] not in readers]
    return [name for name in dict.fromkeys([*names, *structure.last]) if name not in narrowed]


def _shown(feeds: Iterator[Feed], count: int, show: ShowStep) -> Iterator[Feed]:
    for done in range(count):
        show("Measuring each unit's worth", done / count)
        yield next(feeds)
