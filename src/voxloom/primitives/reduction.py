"""Reductions by name, for floats and integers alike."""

from voxloom.frameworks import Array, framework_of
from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES
from voxloom.primitives.adjacency import Adjacency
from voxloom.primitives.matmul import spmm
from voxloom.primitives.maxima import segment_max
from voxloom.primitives.taps import Taps

REDUCTIONS = ("sum", "mean", "max", "min")
FEATURE_TYPES = (*FLOAT_TYPES, *(dtype for dtype in INTEGER_TYPES if dtype != "uint64"))

# The types that kernels take in place of the integer types that they lack.
WIDER = {"int8": "int32", "uint8": "int32", "int16": "int32", "uint16": "int32", "uint32": "int64"}


def reduce_rows(x: Array, adjacency: Adjacency, reduce: str, counts: Array = None) -> Array:
    """Merge the rows of `x` in each list, by one of `REDUCTIONS`. A mean needs the lists' `counts`.

    The result has the type of `x`, except that integers have an int64 sum and a floating-point mean.
    """
    framework = framework_of(x)
    dtype = framework.dtype(x)
    if reduce == "sum":
        return spmm(x if dtype in FLOAT_TYPES else framework.astype(x, "int64"), None, adjacency)
    if reduce == "mean":
        if dtype not in FLOAT_TYPES:
            x = framework.astype(x, "float32" if WIDER.get(dtype) == "int32" else "float64")
        return spmm(x, None, adjacency, counts=counts)
    wide = framework.astype(x, WIDER.get(dtype, dtype))
    return framework.astype(segment_max(wide, adjacency, smallest=reduce == "min"), dtype)


def pool(x: Array, taps: Taps, reduce: str, *, every_tie: bool = False) -> Array:
    """`reduce_rows` over a kernel map's windows. With `every_tie`, each row that is a maximum has a gradient."""
    framework, counts = framework_of(x), None
    adjacency = taps.adjacency(reversible=framework.tracks(x))
    if reduce == "mean":
        counts = framework.astype(framework.sum(framework.astype(taps.table >= 0, "int32"), 0), "int32")
    return segment_max(x, adjacency, every_tie=True) if every_tie else reduce_rows(x, adjacency, reduce, counts)
