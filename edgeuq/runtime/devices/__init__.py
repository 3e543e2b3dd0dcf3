"""From the name of a device to an ONNX Runtime session on it."""
