"""What the answers cost in time and memory, and on which machine."""
