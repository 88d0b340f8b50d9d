"""The primitives in Triton."""
