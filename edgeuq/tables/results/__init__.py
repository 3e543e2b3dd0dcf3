"""Results as JSON Lines, as CSV, or as a table for people."""
