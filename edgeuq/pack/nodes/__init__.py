"""The sums that `score` does in NumPy, as ONNX nodes."""
