"""A predictor and a monitor behind HTTP. It needs the `serve` extra."""

from edgeuq.serve.server import serve

__all__ = ["serve"]
