"""A PyTorch source: running it as the reference, on a copy, so that the user's is untouched."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError, first_line
from edgeuq.export.assumptions import Assumption
from edgeuq.export.sources.source import StoredLabels
from edgeuq.export.tracing.capture import capture
from edgeuq.export.tracing.dropout_calls import (
    Call,
    calls_made,
    intercept_dropout,
    rates_to_mark,
    training_calls,
    unreached_sites,
)
from edgeuq.export.tracing.source_model import Argument, Captured, Feed, WantedOutput
from edgeuq.graph.columns import Encoded
from edgeuq.modalities.modality import ModelInput

_NO_TOKEN = -1
_LAYERS = (
    torch.nn.Embedding,
    torch.nn.EmbeddingBag,
    torch.nn.RNNBase,
    torch.nn.Linear,
    torch.nn.modules.conv._ConvNd,
)


class TorchModel:
    def __init__(self, module: torch.nn.Module, wanted: WantedOutput, original: Any = None) -> None:
        """`original` is the model as it was saved, where `module` is a conversion of it."""
        self._original = _eval_copy(original) if hasattr(original, "config") else original
        self.module = _eval_copy(module)
        self.assumed: list[Assumption] = []
        self.labels: StoredLabels | None = None
        self.output_kind: str | None = None
        self.encoded: dict[int, Encoded] = {}
        self.trees_take_gaps = False
        self._wanted = wanted
        self._outputs: tuple[str, ...] = ()
        self._parameters = inspect.signature(self.module.forward).parameters

    def with_module(self, module: torch.nn.Module) -> "TorchModel":
        """Another model that is called in the same way, and is its own reference."""
        other = copy.copy(self)
        other.module, other._original = _eval_copy(module), None
        return other

    def arguments(self) -> list[Argument]:
        named = [
            Argument(name, required=parameter.default is parameter.empty)
            for name, parameter in self._parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        return named or [Argument("input")]

    def first_layer(self) -> torch.nn.Module | None:
        return next((each for each in self.module.modules() if isinstance(each, _LAYERS)), None)

    def run(self, feed: Feed, masks: Mapping[str, Array] | None = None) -> Array:
        """`masks` multiply the sites that they name. A longer one is cut to the tensor's size."""

        if self._original is not None and masks is None:
            with torch.no_grad():
                return np.asarray(self.predict(self._original, _tensors(feed)).float().numpy())

        def apply(call: Call, tensor: torch.Tensor) -> torch.Tensor | None:
            if masks is None or call.name not in masks:
                return None
            return tensor * torch.tensor(masks[call.name][tuple(map(slice, tensor.shape))])

        with torch.no_grad(), intercept_dropout(self.module, apply, open_attention=bool(masks)):
            return np.asarray(self.predict(self.module, _tensors(feed)).float().numpy())

    def capture(self, inputs: Sequence[ModelInput], feed: Feed) -> Captured:
        spare = _eval_copy(self.module)
        in_training = training_calls(spare, lambda: self._call(spare, _tensors(feed)))
        in_eval = calls_made(self.module, lambda: self._call(self.module, _tensors(feed)))
        rates = rates_to_mark(in_eval, in_training)
        model = capture(_eval_copy(self.module), self.predict, inputs, _tensors(feed), rates)
        return Captured(model, tuple(unreached_sites(self.module, in_eval, in_training, rates)))

    def _call(self, module: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> Any:
        in_order = list(self._parameters)[: len(tensors)] == list(tensors)
        if in_order or not tensors.keys() <= self._parameters.keys():
            return module(*tensors.values())
        return module(**tensors)

    def predict(self, module: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        returned = self._call(module, tensors)
        if isinstance(returned, tuple) and hasattr(returned, "_asdict"):
            returned = returned._asdict()
        elif not isinstance(returned, Mapping):
            returned = dict(
                enumerate(returned if isinstance(returned, tuple | list) else [returned])
            )
        outputs = {
            str(name): value
            for name, value in returned.items()
            if isinstance(value, torch.Tensor) and value.is_floating_point()
        }
        if not self._outputs:
            shapes = {name: tuple(value.shape) for name, value in outputs.items()}
            self._outputs = self._wanted.choose(shapes, self.assumed)
        if len(self._outputs) > 1:
            return torch.cat([outputs[name].reshape(-1, 1) for name in self._outputs], dim=1)
        return outputs[self._outputs[0]]


def _tensors(feed: Feed) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(array) for name, array in feed.items()}


def _eval_copy(module: torch.nn.Module) -> torch.nn.Module:
    """In float32, on the CPU and in eval mode. Weights that are so already are shared."""
    replacements: dict[int, Any] = {}
    for each in module.modules():
        for tensor in (*each._parameters.values(), *each._buffers.values(), *vars(each).values()):
            if isinstance(tensor, torch.Tensor):
                plain = tensor.detach().cpu()
                plain = plain.float() if plain.is_floating_point() else plain
                is_weight = isinstance(tensor, torch.nn.Parameter)
                replacements[id(tensor)] = (
                    torch.nn.Parameter(plain, requires_grad=False) if is_weight else plain.clone()
                )
    try:
        result = copy.deepcopy(module, replacements)
    except Exception as error:
        raise EdgeuqError(
            f"The model cannot be copied: {first_line(error)}. "
            "Remove the attribute that holds such an object, or export a fresh instance."
        ) from error
    for each in result.modules():
        each.training = False
        config = getattr(each, "config", None)
        if getattr(config, "use_cache", False):
            config.use_cache = False  # type: ignore[union-attr]
        # A decoder with no pad token refuses a batch. With one that never occurs, it reads each
        # row's last token, as it does for a row alone; such rows are then never padded.
        if hasattr(each, "score") and getattr(config, "pad_token_id", 0) is None:
            config.pad_token_id = _NO_TOKEN  # type: ignore[union-attr]
    return result
