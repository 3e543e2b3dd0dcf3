"""Rewrites from ONNX to ONNX, without torch: shortening, precision, and the cut."""
