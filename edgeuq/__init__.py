"""Calibrated uncertainty from a trained model, on ONNX Runtime, without PyTorch."""
