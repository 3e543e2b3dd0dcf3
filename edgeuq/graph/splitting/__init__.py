"""Cutting a model into an encoder and a head that takes masks."""
