"""Reductions and softmax over the rows that share an index."""

from voxloom.segments.functions import segment_reduce, segment_softmax

__all__ = ["segment_reduce", "segment_softmax"]
