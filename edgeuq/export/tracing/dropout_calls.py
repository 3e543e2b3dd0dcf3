"""Taking control of every dropout call in a running PyTorch model.

One hook serves the trace, the search for training-only dropout and the reference with given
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

from edgeuq.bundle import Site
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


def calls_made(module: torch.nn.Module, run: Callable[[], object]) -> dict[str, Call]:
    calls: dict[str, Call] = {}
    with (
        torch.no_grad(),
        intercept_dropout(module, lambda call, _: calls.update({call.name: call})),
    ):
        run()
    return calls


def training_calls(spare_copy: torch.nn.Module, run: Callable[[], object]) -> dict[str, Call]:
    for each in spare_copy.modules():
        each.training = not isinstance(each, torch.nn.modules.batchnorm._NormBase)
    try:
        with torch.random.fork_rng(devices=[]):
            return calls_made(spare_copy, run)
    except Exception:
        # Some models want targets in training. Their dropout modules are still listed.
        return {}


def rates_to_mark(in_eval: Mapping[str, Call], in_training: Mapping[str, Call]) -> dict[str, float]:
    """Attention passes a rate of 0 in eval mode, so its rate is the one seen in training."""
    rates = {name: call.rate or in_training.get(name, call).rate for name, call in in_eval.items()}
    return {
        name: rate
        for name, rate in rates.items()
        if in_eval[name].kind != "alpha"
        and rate < 1
        and (rate or in_eval[name].kind != "attention")
    }


def unreached_sites(
    module: torch.nn.Module,
    in_eval: Mapping[str, Call],
    in_training: Mapping[str, Call],
    marked: Mapping[str, float],
) -> Iterator[Site]:
    calls = {**in_training, **in_eval}
    for name, call in calls.items():
        if name not in marked and call.rate:
            reason = "alpha dropout is not sampled" if call.kind == "alpha" else "it drops all"
            only_training = "not found in the graph, as it runs only in training"
            yield Site(
                name=name, rate=call.rate, frozen=reason if name in in_eval else only_training
            )
    for path, each in module.named_modules():
        if isinstance(each, torch.nn.RNNBase) and each.dropout and each.num_layers > 1:
            yield Site(name=path or "rnn", rate=each.dropout, frozen="inside a recurrent layer")
        elif isinstance(each, torch.nn.MultiheadAttention) and each.dropout:
            yield Site(name=path, rate=each.dropout, frozen="inside MultiheadAttention")
        elif isinstance(each, torch.nn.modules.dropout._DropoutNd) and each.p and path not in calls:
            # Transformers keeps attention's rate in a module that is never called itself.
            parent = path.rpartition(".")[0]
            if f"{parent}.attention_dropout" not in calls and f"{parent}.dropout" not in calls:
                yield Site(name=path, rate=each.p, frozen="not found in the graph")
