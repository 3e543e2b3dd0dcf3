"""Fitting early exits: teaching their heads, and choosing the threshold."""
