"""Running one head graph: all of a method's draws in one call, where they fit the budget."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import HeadGraph
from edgeuq.runtime.batches import MOST_ROWS, row_size
from edgeuq.runtime.devices.session import Session, Tensor
from edgeuq.uncertainty.samplers import Sampler, Sampling

_CACHED_VALUES = 2**26  # 256 MB of masks; more are drawn again for each batch
_TOKEN_STEP = 32  # masks over tokens are drawn for the next multiple, to serve later batches

NoiseFeed = dict[str, Tensor]
WholeRun = Callable[[dict[str, Array]], Array]  # from a model's inputs to its samples


class HeadRun:
    """A head graph with one choice of sampling. Its noise is drawn once and kept on the device."""

    def __init__(
        self, graph: HeadGraph, session: Session, sampler: Sampler, sampling: Sampling
    ) -> None:
        self.graph = graph
        self.draws = 1 + sampling.k * sampler.random
        self._session = session
        self._most_samples = math.inf if session.device.is_processor else MOST_ROWS // graph.members
        self._size_without_tokens = row_size(graph, 0)
        self._sampler = sampler
        self._sampling = sampling
        self._over_tokens = any("tokens" in noise.shape for noise in graph.noise)
        self._cached: tuple[int, list[NoiseFeed], int] = (-1, [], 0)  # tokens, feeds, draws each

    def size(self, tokens: int) -> float:
        """What all the draws for one row take of the batch budget."""
        return self.draws * row_size(self.graph, tokens)

    def __call__(
        self,
        values: Mapping[str, Tensor],
        tokens: int,
        budget: float,
        outputs: Sequence[str],
        rows: int = 1,
    ) -> list[Array]:
        """The samples [rows, draws, outputs], then any views. `budget` is for each row."""
        feed = {name: values[name] for name in self.graph.inputs}
        at_once = self.draws
        if at_once > 1:
            size = tokens if self.graph.per_token else self._size_without_tokens
            at_once = int(min(at_once, budget / size, self._most_samples / rows)) or 1
        calls = [self._session.run(feed | noise, outputs) for noise in self._noise(tokens, at_once)]
        if len(calls) == 1:
            return calls[0]
        return [np.concatenate([call[0] for call in calls], axis=1), *calls[0][1:]]

    def through(self, whole: Session) -> WholeRun:
        """The same draws, from a graph that holds the encoder too."""
        (noise,), samples = self._noise(0, self.draws), list(self.graph.outputs[:1])
        return lambda feed: whole.run(feed | noise, samples)[0]

    def _noise(self, tokens: int, at_once: int) -> Iterable[NoiseFeed]:
        # The graph cuts each mask to the batch's length, so a longer mask serves as well.
        tokens = -(-tokens // _TOKEN_STEP) * _TOKEN_STEP if self._over_tokens else 0
        cached_tokens, feeds, cached_at_once = self._cached
        if tokens <= cached_tokens and at_once // 2 < cached_at_once <= at_once:
            return feeds
        drawn = self._draw(tokens, at_once)
        values = sum(math.prod(noise.sizes(tokens)) for noise in self.graph.noise)
        if values * self.draws > _CACHED_VALUES:
            return drawn
        feeds = list(drawn)
        self._cached = (tokens, feeds, at_once)
        return feeds

    def _draw(self, tokens: int, at_once: int) -> Iterator[NoiseFeed]:
        streams = {
            noise.input: self._sampler.draws(noise, noise.sizes(tokens), self._sampling)
            for noise in self.graph.noise
        }
        for _ in range(0, self.draws, at_once):
            yield {
                name: self._session.upload(np.stack(list(itertools.islice(stream, at_once))))
                for name, stream in streams.items()
            }
