"""Taking control of every dropout call in a running PyTorch model.

One hook serves the trace, the census of training-only dropout and the reference with given
masks, so all three agree on what a site is called. Working on calls rather than on modules also
finds `F.dropout`, and gives a module that is called twice two sites.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from edgeuq.graph.sites import SiteNames

_KINDS = {
    "dropout": "units",
    "dropout1d": "channels",
    "dropout2d": "channels",
    "dropout3d": "channels",
    "feature_dropout": "channels",
    "alpha_dropout": "alpha",
    "feature_alpha_dropout": "alpha",
}


@dataclass(frozen=True)
class Call:
    name: str
    rate: float
    kind: str  # "units", "channels", "alpha" or "attention"


# Given a call and its input, gives the output; None leaves the input as it is.
OnCall = Callable[[Call, torch.Tensor], torch.Tensor | None]


@contextmanager
def intercept_dropout(
    module: torch.nn.Module, on_call: OnCall, *, open_attention: bool = True
) -> Iterator[None]:
    """Without `open_attention`, PyTorch's own attention runs, and its dropout is not offered."""
    mode = _Interceptor(on_call, open_attention)
    with ExitStack() as stack:
        for path, each in module.named_modules():
            stack.enter_context(each.register_forward_pre_hook(mode.entering(path)))
            stack.enter_context(each.register_forward_hook(mode.leave, always_call=True))
        stack.enter_context(mode)
        yield


class _Interceptor(TorchFunctionMode):
    def __init__(self, on_call: OnCall, open_attention: bool) -> None:
        self._on_call = on_call
        self._open_attention = open_attention
        self._names = SiteNames()
        self._modules: list[tuple[str, torch.nn.Module]] = []

    def entering(self, path: str) -> Callable[[torch.nn.Module, Any], None]:
        return lambda module, _: self._modules.append((path, module))

    def leave(self, *_: Any) -> None:
        self._modules.pop()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "").partition(".")[0]
        if name == "scaled_dot_product_attention":
            return self._attend(*args, **kwargs)
        if name.removesuffix("_") not in _KINDS:
            return func(*args, **kwargs)
        given = dict(zip(("input", "p", "training", "inplace"), args, strict=False)) | kwargs
        tensor, kind = given["input"], _KINDS[name.removesuffix("_")]
        result = self._on_call(self._call("dropout", given.get("p", 0.5), kind), tensor)
        if result is None:
            return tensor
        return tensor.copy_(result) if given.get("inplace") or name.endswith("_") else result

    def _call(self, function: str, rate: float, kind: str) -> Call:
        path, module = self._modules[-1]
        is_own = path and function == "dropout" and not module._modules and not module._parameters
        name = path if is_own else f"{path}.{function}".lstrip(".")
        return Call(self._names.next(name), float(rate), kind)

    def _attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        """Attention written out, which exposes its dropout and gives the graph one plain form."""
        if not self._open_attention:
            return functional.scaled_dot_product_attention(
                query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        if enable_gqa:
            key, value = (
                x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value)
            )
        scores = query @ key.transpose(-2, -1) * (scale or 1 / math.sqrt(query.size(-1)))
        if is_causal:
            attn_mask = torch.arange(query.size(-2))[:, None] >= torch.arange(key.size(-2))
        if attn_mask is not None:
            # A finite floor keeps a row with nothing to attend to from becoming NaN.
            lowest = torch.finfo(scores.dtype).min
            is_switch = attn_mask.dtype == torch.bool
            bias = torch.where(attn_mask, 0.0, lowest) if is_switch else attn_mask.clamp_min(lowest)
            scores = scores + bias
        weights = scores.softmax(-1)
        dropped = self._on_call(self._call("attention_dropout", dropout_p, "attention"), weights)
        return (weights if dropped is None else dropped) @ value
