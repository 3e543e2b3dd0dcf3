"""Early exit as one graph, which mirrors `runtime/early_exit.py`.

After each exit, the rows that go on are gathered, and an If runs the rest only if there are any.
Their answers are then written over the exit's own. So a batch of any size skips what it can.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from edgeuq.bundle import Exit, Graph
from edgeuq.graph.edit import Builder, name_of, producer
from edgeuq.pack.engine import JoinedGraph, splice
from edgeuq.pack.novelty import novelty_rank
from edgeuq.pack.tasks.summary import DrawNodes
from edgeuq.pack.terms import Term
from edgeuq.runtime.early_exit import StagedEngine, StagedMethod
from edgeuq.uncertainty.exits import DISSENT, EXIT, NOVELTY_AT_EXIT
from edgeuq.uncertainty.novelty import INPUT
from edgeuq.uncertainty.samplers import SAMPLERS

_DRAWS = "draws"
_NO_CLASS = 1e30  # taken from a logit, so that it is not the largest

Answers = dict[str, Term]  # the draws, and the views of early exit: each float [rows, *, *]


class _Arrivals(NamedTuple):
    """The rows that reach a stage."""

    values: dict[str, ir.Value]
    notes: dict[str, Term]  # with novelty: their input's statistics, and the highest rank so far


class JoinedCascade(JoinedGraph):
    def __init__(self, model: ir.Model, engine: StagedEngine, method: StagedMethod) -> None:
        super().__init__(model, engine)
        self._engine, self._method = engine, method
        self._weights: dict[str, ir.Value] = {}
        self._student: Term | None = None

    def cascade_draws(self) -> DrawNodes:
        notes = {INPUT: self.view(INPUT)} if self._engine.novelty else {}
        answers = self._answer_from(0, _Arrivals(dict(self._inputs), notes))
        drawn = answers.pop(_DRAWS)
        answers[DISSENT] = answers[EXIT] * 0.0
        if self._student is not None:
            width = self._method.head.output.width
            is_answer = drawn.part(1, 0, 1).one_hot_of_largest(width).cast()
            lead = (self._student - is_answer * _NO_CLASS).max(2) - (self._student * is_answer).sum(
                2
            )
            answers[DISSENT] = (answers[EXIT] > 0.0).choose(lead.op("Sigmoid"), 0.0)
            drawn = drawn * (answers[DISSENT] * -self._engine.plan.dissent_weight).exp()
        is_random = SAMPLERS[self._method.head.sampler].random
        return DrawNodes(drawn.part(1, 1) if is_random else drawn, drawn.part(1, 0, 1), answers)

    def _answer_from(self, at: int, rows: _Arrivals) -> Answers:
        """For rows that reach this stage, wherever they then leave."""
        plan, novelty = self._engine.plan, self._engine.novelty
        # The heads and the views of the full depth look their inputs up here.
        known = self._encoded[0] = rows.values | self._stage(plan.stages[at], rows.values)
        way_out = plan.exits[at] if at < len(plan.exits) else None
        head = way_out.head if way_out else self._method.head.graphs[0]
        depth = way_out.block if way_out else self._bundle.manifest.full_depth
        drawn = Term(self._build, self._head(head, self._method))
        one_a_row = drawn.op("Shape", end=1).op("Concat", [1, 1], axis=0)
        answers = {_DRAWS: drawn, EXIT: drawn.constant(float(depth)).op("Expand", one_a_row)}
        if novelty:
            fit = novelty.by_exit[str(depth)]
            views = {
                name: Term(self._build, known[name]) if way_out else self.view(name)
                for name in fit.views
            }
            answers[NOVELTY_AT_EXIT] = novelty_rank(fit, views | rows.notes)
        if way_out is None:
            return answers
        if way_out.logits:
            self._student = Term(self._build, known[way_out.logits]).op("Unsqueeze", [1])
        leaves, notes = Term(self._build, known[way_out.margin]) >= plan.threshold, dict(rows.notes)
        if novelty:
            rank = answers[NOVELTY_AT_EXIT].op("Squeeze", [1, 2])
            notes[NOVELTY_AT_EXIT] = rank.at_least(notes.get(NOVELTY_AT_EXIT, 0.0))
            leaves = leaves & (notes[NOVELTY_AT_EXIT] <= novelty.gate)
        return self._going_on(at, way_out, ~leaves, _Arrivals(known, notes), answers)

    def _going_on(
        self, at: int, way_out: Exit, stays: Term, rows: _Arrivals, answers: Answers
    ) -> Answers:
        places = stays.op("NonZero").op("Reshape", [-1])

        def with_later_answers() -> list[Term]:
            values = {
                name: Term(self._build, rows.values[name]).op("Gather", places, axis=axis).value
                for name, axis in way_out.carried.items()
            }
            notes = {name: each.op("Gather", places) for name, each in rows.notes.items()}
            later = self._answer_from(at + 1, _Arrivals(values, notes))
            column = places.op("Unsqueeze", [1, 2])
            return [
                own.op("ScatterElements", column.op("Expand", later[n].op("Shape")), later[n])
                for n, own in answers.items()
            ]

        chosen = (
            places.op("Shape")
            .op("Greater", [0])
            .op(
                "If",
                then_branch=_branch(self._build, with_later_answers),
                else_branch=_branch(
                    self._build, lambda: [own.op("Identity") for own in answers.values()]
                ),
            )
        )
        node = producer(chosen.value)
        node.resize_outputs(len(answers))
        for output in node.outputs[1:]:
            output.name = self._build.fresh_name("answers")
        return {n: Term(self._build, each) for n, each in zip(answers, node.outputs, strict=True)}

    def _stage(self, stage: Graph, values: Mapping[str, ir.Value]) -> dict[str, ir.Value]:
        """Two stages look up the words, so the stages share their weights by name."""
        return splice(self._model, self._bundle.graph(stage.file), values, self._weights)


def _branch(build: Builder, add_nodes: Callable[[], list[Term]]) -> ir.Graph:
    """The nodes that this adds, moved to a graph of their own with the weights that only they read.

    They are built in the main graph first, where every name is kept apart from all others.
    """
    graph = build.graph
    earlier = len(graph)
    outputs = [each.value for each in add_nodes()]
    nodes = list(graph)[earlier:]
    graph.remove(nodes)
    for output in outputs:
        output.dtype = ir.DataType.FLOAT
    branch = ir.Graph([], outputs, nodes=nodes, name=build.fresh_name("branch"))
    inside = set(branch.all_nodes())
    for weight in list(graph.initializers.values()):
        if weight.uses() and inside.issuperset(weight.consumers()):
            del graph.initializers[name_of(weight)]
            branch.register_initializer(weight)
    return branch
