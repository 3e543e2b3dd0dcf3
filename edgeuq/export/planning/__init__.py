"""Working out what a model takes and what its outputs mean."""
