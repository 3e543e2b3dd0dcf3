"""Checking a written bundle against its source."""
