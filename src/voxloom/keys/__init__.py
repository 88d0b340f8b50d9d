"""Packing coordinates into 64-bit keys, and sorting those."""
