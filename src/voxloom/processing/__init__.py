"""Work on clouds that come in chunks, in memory that does not grow with their size."""
