"""Cutting an encoder into stages, with an exit after each."""
