"""The planners in Triton."""
