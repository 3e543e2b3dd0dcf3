"""How good the answers are: each row's outcome, the figures, and their intervals."""
