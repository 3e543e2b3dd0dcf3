"""Integer arithmetic: with a scale for each token, or with scales fixed on example rows."""
