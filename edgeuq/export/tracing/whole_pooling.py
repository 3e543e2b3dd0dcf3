"""Tracing a pool over the whole text as a reduction. As a pool, it would fix the text's length."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_POOLS = {
    f"{adaptive}{kind}_pool{rank}d": (reduce, rank, bool(adaptive))
    for adaptive in ("", "adaptive_")
    for kind, reduce in (("max", torch.amax), ("avg", torch.mean))
    for rank in (1, 2)
}
_PLAIN = {"padding": 0, "dilation": 1, "return_indices": False, "divisor_override": None}


class WholePooling(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        pool = _POOLS.get(getattr(func, "__name__", "").partition(".")[0])
        if pool and len(args) in (1, 2) and all(kwargs.get(k, v) == v for k, v in _PLAIN.items()):
            reduce, rank, adaptive = pool
            given = (
                args[1] if len(args) > 1 else kwargs.get("kernel_size", kwargs.get("output_size"))
            )
            sizes = given if isinstance(given, tuple | list) else [given] * rank
            whole = [1] * rank if adaptive else args[0].shape[-rank:]
            # Compared as text, since == on a free size would fix it at the example's value.
            if list(map(str, sizes)) == list(map(str, whole)):
                return reduce(args[0], dim=list(range(-rank, 0)), keepdim=True)
        return func(*args, **kwargs)
