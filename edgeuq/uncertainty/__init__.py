"""What all tasks share: samplers, scores, thresholds, novelty and ranking. NumPy only."""
