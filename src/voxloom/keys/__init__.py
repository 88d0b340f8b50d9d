"""Packing integer coordinates into 64-bit keys, and sorting them."""
