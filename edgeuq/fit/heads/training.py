"""From encoded rows to a head and its graph. Unlike the package, this imports torch and onnx."""

from dataclasses import dataclass

import torch

from edgeuq.arrays import Array
from edgeuq.bundle import Head, Manifest
from edgeuq.fit.heads.bayesian import bayes_by_backprop, normal_layer
from edgeuq.fit.heads.examples import Encoded, Examples
from edgeuq.fit.heads.networks import train_networks
from edgeuq.fit.heads.problem import pose_problem
from edgeuq.fit.heads.recipe import Recipe
from edgeuq.graph.fitted_heads import Networks, NormalLayer, head_graph
from edgeuq.runtime.devices.providers import find_device
from edgeuq.runtime.devices.session import Session
from edgeuq.runtime.engine.heads import HeadRun
from edgeuq.runtime.given_rows import ShowStep
from edgeuq.uncertainty.samplers import SAMPLERS, Sampling
from edgeuq.uncertainty.summary import Draws


@dataclass(frozen=True)
class TrainedHead:
    head: Head
    content: bytes  # of its one graph

    def draw(self, rows: Encoded) -> Draws:
        """Runs the graph itself, at the default sampling."""
        (graph,), sampler = self.head.graphs, SAMPLERS[self.head.sampler]
        run = HeadRun(graph, Session(self.content, find_device("cpu")), sampler, Sampling())
        feed = dict(zip(graph.inputs, _features(rows), strict=False))
        (outputs,) = run(feed, 0, run.size(0), graph.outputs)
        return Draws(outputs[:, sampler.random :], outputs[:, 0])


def train_head(
    recipe: Recipe, examples: Examples, manifest: Manifest, show: ShowStep
) -> TrainedHead:
    def on_progress(fraction: float | None) -> None:
        show(f"Training {recipe.method}", fraction)

    on_progress(None)
    problem = pose_problem(examples, recipe.output)
    random = torch.Generator().manual_seed(recipe.seed % 2**63)
    weights: NormalLayer | Networks
    if recipe.method == "laplace":
        weights = normal_layer(problem, problem.posterior)
    elif recipe.method == "bbb":
        weights = normal_layer(problem, bayes_by_backprop(problem, random, on_progress))
    else:
        weights = train_networks(problem, recipe.members, recipe.anchored, random, on_progress)

    names = [manifest.encoders[0].views["last"]]
    if problem.basis.reads_outputs:
        names.append(manifest.heads["softmax"].graphs[0].outputs[0])
    shapes = [array.shape[1:] for array in _features(examples.known.train)]
    graph, content = head_graph(recipe.method, weights, dict(zip(names, shapes, strict=False)))
    return TrainedHead(
        Head(sampler=recipe.sampler, output=problem.output, graphs=(graph,)), content
    )


def _features(rows: Encoded) -> tuple[Array, Array]:
    """As the engine offers them: the model's outputs have an axis for their one draw."""
    return rows.last, rows.outputs[:, None]
