"""The sampling dial: which dropout sites `mc` samples, and what each choice costs."""

import dataclasses
import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from edgeuq.bundle import Site
from edgeuq.errors import OptionError
from edgeuq.graph.edit import operand
from edgeuq.graph.shapes import Shapes
from edgeuq.graph.sites import Mark, insert_site, mark_of, marked, set_mark
from edgeuq.graph.split import head_share
from edgeuq.graph.structure import RepeatedBlock, weighted_layers
from edgeuq.spelling import option

ADDED_SITE = "added_dropout"


@dataclass(frozen=True)
class SamplingChoice:
    """One choice of the dropout that `mc` samples, and its cost."""

    sample: str  # as `--sample` takes it
    sites: int  # how many calls of dropout it samples
    head_share: float  # the share of one pass's arithmetic that every sample repeats

    def passes(self, k: int) -> float:
        """The estimated cost of `k` samples, in passes through the model."""
        return 1 + k * self.head_share


@dataclass(frozen=True)
class Dial:
    """A graph's sites in order, each with the number of blocks that are finished before it."""

    depths: dict[str, int]
    blocks: int
    rates: dict[str, float]
    unusable: frozenset[str]  # their rows are folded into another axis

    def select(self, sample: str, *, dormant: bool = False) -> list[str]:
        """With `dormant`, sites whose rate is 0 count too."""
        usable = [n for n in self.depths if n not in self.unusable and (dormant or self.rates[n])]
        head = [name for name in usable if self.depths[name] == self.blocks > 0] or usable[-1:]
        if sample in ("head", "all"):
            return head if sample == "head" else usable
        if not sample.startswith("blocks:"):
            return self._by_name(sample, usable)
        count = sample.removeprefix("blocks:")
        if not re.fullmatch(r"[0-9]{1,6}", count) or not 1 <= int(count) <= self.blocks:
            limit = f"N from 1 to {self.blocks}" if self.blocks else "a model with repeated blocks"
            raise OptionError(
                f"{option('--sample', 'blocks:N')} needs {limit}. Or use head, all or sites' names."
            )
        return [n for n in usable if self.depths[n] >= self.blocks - int(count) or n in head]

    def _by_name(self, sample: str, usable: Sequence[str]) -> list[str]:
        chosen: set[str] = set()
        for pattern in (part.strip() for part in sample.split(",")):
            matches = [n for n in usable if fnmatch.fnmatchcase(n.partition("#")[0], pattern)]
            if not (matches := matches or [n for n in usable if n == pattern]):
                known = ", ".join(usable) or f"none (see {option('--add-dropout')})"
                raise OptionError(
                    f"{option('--sample')} names {pattern!r}, which is not a site with dropout to "
                    f"sample. Use head, all, blocks:N, or some of: {known}."
                )
            chosen.update(matches)
        return [name for name in usable if name in chosen]


def read_dial(graph: ir.Graph, blocks: Sequence[RepeatedBlock], shapes: Shapes) -> Dial:
    position = {node: index for index, node in enumerate(graph)}
    spans = [[position[n] for n in block.nodes if n in position] for block in blocks]
    sites = marked(graph)

    def depth(node: ir.Node) -> int:
        if spans and position[node] < spans[0][0]:
            return -1
        return sum(span[-1] < position[node] for span in spans)

    return Dial(
        depths={mark.name: depth(node) for node, mark in sites.items()},
        blocks=len(blocks),
        rates={mark.name: mark.rate for mark in sites.values()},
        unusable=frozenset(
            mark.name
            for node, mark in sites.items()
            if mark.name != ADDED_SITE and shapes.batch_axis(node.outputs[0]) is None
        ),
    )


def add_dropout(
    graph: ir.Graph, blocks: Sequence[RepeatedBlock], shapes: Shapes, sample: str, rate: float
) -> None:
    """Give the rate to the chosen sites that have none, and to the last layer if it has no site."""
    layers = weighted_layers(graph)
    if not layers:
        raise OptionError(
            f"The model has no layer to put dropout before. Leave out {option('--add-dropout')}."
        )
    feeding = operand(layers[-1], 0).producer()
    dial = read_dial(graph, blocks, shapes)
    in_head = any(depth == dial.blocks > 0 for depth in dial.depths.values())
    inserts = not in_head and not (feeding is not None and mark_of(feeding))
    if inserts:
        insert_site(graph, layers[-1], Mark(ADDED_SITE, 0.0))
    chosen = read_dial(graph, blocks, shapes).select(sample, dormant=True)
    dormant = {n: m for n, m in marked(graph).items() if m.name in chosen and not m.rate}
    if not dormant:
        raise OptionError(
            f"The chosen sites already have dropout, so {option('--add-dropout')} has nothing to "
            "add. Leave it out; `edgeuq score --dropout-rate` samples at another rate."
        )
    for node, mark in dormant.items():
        set_mark(node, dataclasses.replace(mark, rate=rate))


def list_sites(dial: Dial, sampled: Sequence[str]) -> list[Site]:
    def frozen(name: str) -> str | None:
        if name in sampled:
            return None
        if not dial.rates[name]:
            return "its rate is 0"
        return "its rows share an axis with tokens" if name in dial.unusable else "outside --sample"

    return [Site(name=name, rate=rate, frozen=frozen(name)) for name, rate in dial.rates.items()]


def choices(graph: ir.Graph, dial: Dial, sample: str, shapes: Shapes) -> list[SamplingChoice]:
    """The chosen setting, and each other that samples something different."""
    steps = [f"blocks:{count}" for count in (1, 2, 4, 8, 16) if count < dial.blocks]
    by_sites = {
        tuple(dial.select(each)): each for each in reversed([sample, "head", "all", *steps])
    }
    found = [
        SamplingChoice(name, len(sites), head_share(graph, sites, shapes))
        for sites, name in by_sites.items()
        if sites
    ]
    return sorted(found, key=lambda choice: (choice.head_share, choice.sites))
