"""Structured pruning, repair and distillation: `pipeline.py` reads top to bottom."""
