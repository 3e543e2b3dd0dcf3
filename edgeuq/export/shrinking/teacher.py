"""The original model as a teacher: its outputs, and the rows that it is asked about."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgeuq.fit.altered_rows import altered_rows, altered_values
from edgeuq.modalities.text.tokens import TextPreprocessor
from edgeuq.runtime.batches import FixedShapes, plan_batches
from edgeuq.runtime.engine import Engine
from edgeuq.tables import Rows

Feed = Mapping[str, Tensor]

_POOL_TEXTS, _POOL_ROWS = 4096, 128  # prepared together, and sorted by their length
_BATCH_TOKENS, _MOST_ROWS, _BATCH_VALUES = 480, 32, 2**19
# Texts are padded to these, so that a layer always gets one size and compiles its kernel once.
_LENGTHS = np.array(
    [length for length in range(4, _BATCH_TOKENS + 1) if not _BATCH_TOKENS % length]
)
_OWN_SHARE = 0.3  # of the rows; the others are altered


@dataclass(frozen=True)
class Teacher:
    model: nn.Module
    call: Callable[[nn.Module, Feed], Tensor]  # the teacher or a student, on a batch
    last: Sequence[str]  # the layers whose outputs are the model's, before any activation
    has_classes: bool
    mask: str | None  # the input that tells tokens from padding

    @property
    def has_fast_halves(self) -> bool:
        """Whether the device multiplies bfloat16 itself, which then takes a third of the time."""
        if next(self.model.parameters()).is_cuda:
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))

    def in_halves(self) -> AbstractContextManager[Any]:
        device = next(self.model.parameters()).device
        return torch.autocast(device.type, torch.bfloat16, enabled=self.has_fast_halves)

    def outputs(self, seen: Mapping[str, tuple[Tensor, Tensor]]) -> Tensor:
        """[rows, outputs]. Where a model pools after its last layer, their mean."""
        parts = []
        for name in self.last:
            output, is_linear = (
                seen[name][1].float(),
                isinstance(self.model.get_submodule(name), nn.Linear),
            )
            output = output if is_linear else output.movedim(1, -1)
            parts.append(output.reshape(len(output), -1, output.shape[-1]).mean(1))
        return torch.cat(parts, dim=1)

    def gives_logits(self, outputs: Tensor) -> bool:
        return self.has_classes and len(self.last) == 1 and outputs.shape[1] > 1

    def prediction(self, outputs: Tensor) -> Tensor:
        """One number whose gradient shows what matters: the log-odds of each row's own class, or
        else a random mix of the outputs."""
        if not self.gives_logits(outputs):
            return (outputs * torch.randn(outputs.shape).sign().to(outputs.device)).sum()
        best, own = outputs.max(dim=1, keepdim=True)
        return (best[:, 0] - outputs.scatter(1, own, -torch.inf).logsumexp(1)).sum()


def endless_feeds(engine: Engine, rows: Rows, seed: int, device: torch.device) -> Iterator[Feed]:
    """Batches of the rows and of altered copies, in a seeded order, a few at a time in memory."""
    rng, prepare = np.random.default_rng(seed), engine.prepare
    shapes = FixedShapes(manifest := engine.bundle.manifest)
    texts = (
        altered_rows(rows.inputs, prepare, seed) if isinstance(prepare, TextPreprocessor) else None
    )
    order = itertools.chain.from_iterable(rng.permutation(len(rows)) for _ in itertools.count())
    while True:
        own = int(_OWN_SHARE * _POOL_TEXTS) if texts else _POOL_ROWS
        pool = rows.take(np.fromiter(itertools.islice(order, own), int))
        inputs: Any = (
            [*pool.inputs, *itertools.islice(texts, _POOL_TEXTS - own)] if texts else pool.inputs
        )
        with pool.naming_bad_rows():
            prepared = prepare(inputs)
        values = sum(each.size for each in prepared.feed(slice(1)).values())

        def capacity(tokens: int, values: int = values) -> int:
            fitting = (
                _BATCH_TOKENS // tokens if tokens else min(_BATCH_VALUES // values, _MOST_ROWS)
            )
            return max(fitting, 1)

        if shapes.widens and (lengths := prepared.lengths) is not None:
            padded = _LENGTHS.take(_LENGTHS.searchsorted(lengths), mode="clip")
            prepared = replace(
                prepared, lengths=np.maximum(lengths, padded.clip(max=engine.modality.lengths.most))
            )
        batches = list(plan_batches(prepared, capacity, 0))
        for at in rng.permutation(len(batches)):
            feed = shapes.widened(prepared.feed(batches[at][0]), batches[at][1])
            if not texts and rng.random() > _OWN_SHARE:
                for name in (item.name for item in manifest.inputs if item.role == "values"):
                    is_signal = feed[name].ndim > 2 or manifest.preprocess.kind != "numbers"
                    feed[name] = altered_values(feed[name], is_signal, rng)
            yield {name: torch.tensor(each, device=device) for name, each in feed.items()}
