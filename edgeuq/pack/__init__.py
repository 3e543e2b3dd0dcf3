"""A bundle and one way of scoring it, as one ONNX file. Needs onnx and onnx-ir, but no torch."""

from edgeuq.pack.pipeline import PackResult, pack

__all__ = ["PackResult", "pack"]
