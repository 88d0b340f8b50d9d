"""Stands in for the parts of `cumm` that callers of spconv touch."""
