"""Reductions by name, for floats and integers alike."""

from voxloom.frameworks import Array, framework_of
from voxloom.frameworks.base import FLOAT_TYPES, INTEGER_TYPES
from voxloom.primitives.adjacency import Adjacency
from voxloom.primitives.matmul import spmm
from voxloom.primitives.maxima import segment_max

REDUCTIONS = ("sum", "mean", "max", "min")
FEATURE_TYPES = (*FLOAT_TYPES, *(dtype for dtype in INTEGER_TYPES if dtype != "uint64"))

# The types that kernels take in place of the integer types that they lack.
WIDER = {"int8": "int32", "uint8": "int32", "int16": "int32", "uint16": "int32", "uint32": "int64"}


def reduce_rows(x: Array, edges: Adjacency, reduce: str, counts: Array = None) -> Array:
    """Merge the rows of `x` in each list, by one of `REDUCTIONS`. A mean needs the lists' `counts`.

    The result has the type of `x`, except that integers have an int64 sum and a floating-point mean.
    """
    framework = framework_of(x)
    dtype = framework.dtype(x)
    if reduce == "sum":
        return spmm(x if dtype in FLOAT_TYPES else framework.astype(x, "int64"), None, edges)
    if reduce == "mean":
        if dtype not in FLOAT_TYPES:
            x = framework.astype(x, "float32" if WIDER.get(dtype) == "int32" else "float64")
        return spmm(x, None, edges, counts=counts)
    wide = framework.astype(x, WIDER.get(dtype, dtype))
    return framework.astype(segment_max(wide, edges, smallest=reduce == "min"), dtype)
