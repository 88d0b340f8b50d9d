"""Generated scenes and scans, whose labels and poses are known."""
