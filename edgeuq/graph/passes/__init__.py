"""Rewrites of one graph in place."""
