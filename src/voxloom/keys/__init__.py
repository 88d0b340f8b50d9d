"""Sorting the 64-bit keys that coordinates are packed into."""
