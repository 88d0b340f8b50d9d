"""The planners in Numba: sorted keys, merged with advancing cursors."""
