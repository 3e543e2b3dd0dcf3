"""Running a source as the reference, and capturing it as a graph with its dropout marked."""
