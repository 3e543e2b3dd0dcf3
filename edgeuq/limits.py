"""Stated limits. Each lies well above real use, and is checked before any work is done."""

MAX_SAMPLES = 10_000
MAX_ROW_CHARACTERS = 10_000_000
MAX_IMAGE_PIXELS = 80_000_000
MAX_MANIFEST_BYTES = 16_000_000

# Defaults that `--help` shows, and so must be known before anything heavy is imported.
FALSE_ALARM_EVERY = 100_000  # rows
HOST, PORT = "127.0.0.1", 8000
WIDEST_TABLE = 4096  # in columns, for categories, gaps, and novelty without features
