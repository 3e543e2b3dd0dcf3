"""Fitting a head: its recipe, the encoded examples, the training and the stored graph."""
