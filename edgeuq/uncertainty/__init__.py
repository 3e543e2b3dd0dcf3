"""Samplers, output kinds, measures and metrics. NumPy only."""
