VERSION = "0.3.0"
FORMAT_VERSION = 3  # of all that is stored, but for a pack, which has its own
