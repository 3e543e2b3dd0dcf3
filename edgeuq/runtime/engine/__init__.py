"""From prepared rows to draws: batches, the encoder, the heads and early exit."""
