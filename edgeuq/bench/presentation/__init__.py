"""Results as tables, charts, sentences and a page."""
