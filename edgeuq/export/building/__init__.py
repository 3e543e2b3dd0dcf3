"""From a captured graph to a written bundle."""
