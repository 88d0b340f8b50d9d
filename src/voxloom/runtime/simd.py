"""A SIMD vector type for Numba kernels, one register wide.

Vectors support `+`, `-` and `*`. Loads and stores take a C-contiguous array and a flat index.
The element type, and so the number of lanes, comes from the array.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

from voxloom.runtime.bounds import guard_for

_features = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
VECTOR_BYTES = 64 if "+avx512f" in _features else 32 if "+avx" in _features else 16

_I32 = ir.IntType(32)


class Vector(types.Type):
    """The Numba type of a register full of `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lanes = VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(name=f"{dtype}x{self.lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _address(context: Any, builder: Any, kind: Any, array_type: Any, array: Any, index: Any) -> Any:
    """A pointer to the element, or the vector, at a flat index."""
    array = context.make_array(array_type)(context, builder, array)
    pointer = builder.gep(array.data, [index], inbounds=True)
    guard_for(context, builder, array)(pointer, getattr(kind, "lanes", 1))
    return builder.bitcast(pointer, context.get_value_type(kind).as_pointer())


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    first = builder.insert_element(blank, scalar, _I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(_I32, lanes), None))


@intrinsic
def lanes(_: Any, array: Any) -> Any:
    """How many of the array's elements fill a vector; a compile-time constant."""
    count = Vector(array.dtype).lanes
    return types.intp(array), lambda context, builder, signature, args: context.get_constant(types.intp, count)


@intrinsic
def zero(_: Any, array: Any) -> Any:
    """A vector of zeros of the array's element type."""
    vector = Vector(array.dtype)
    return vector(array), lambda context, builder, signature, args: ir.Constant(context.get_value_type(vector), None)


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    """A vector with `scalar` in every lane."""
    vector = Vector(types.unliteral(scalar))
    return vector(vector.dtype), lambda context, builder, signature, args: _broadcast(builder, args[0], vector.lanes)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The vector that starts at a flat index."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, Vector(array.dtype), array, *args)
        return builder.load(address, align=array.dtype.bitwidth // 8)

    return Vector(array.dtype)(array, types.intp), codegen


@intrinsic
def load_splat(_: Any, array: Any, index: Any) -> Any:
    """The element at a flat index, in every lane."""
    vector = Vector(array.dtype)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _broadcast(builder, builder.load(_address(context, builder, array.dtype, array, *args)), vector.lanes)

    return vector(array, types.intp), codegen


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write a vector at a flat index."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, Vector(array.dtype), array, *args[:2])
        builder.store(args[2], address, align=array.dtype.bitwidth // 8)

    return types.void(array, types.intp, Vector(array.dtype)), codegen


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to fetch the cache line at a flat index, which may lie outside the array."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(3), _I32(1)])  # for reading, into every level, as data

    return types.void(array, types.intp), codegen


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where the CPU has it."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(builder.fmul(args[0], args[1], flags=["contract"]), args[2], flags=["contract"])

    return a(a, a, a), codegen


def _overload_operator(symbols: tuple[Callable[..., Any], ...], instruction: str) -> None:
    @intrinsic
    def combine(_: Any, a: Any, b: Any) -> Any:
        return a(a, a), lambda context, builder, signature, args: getattr(builder, instruction)(*args)

    def resolve(a, b):  # type: ignore[no-untyped-def]  # Numba wants this signature to equal the lambda's
        if isinstance(a, Vector) and a == b and isinstance(a.dtype, types.Float):
            return lambda a, b: combine(a, b)
        return None

    for symbol in symbols:
        overload(symbol)(resolve)


_overload_operator((operator.add, operator.iadd), "fadd")
_overload_operator((operator.sub, operator.isub), "fsub")
_overload_operator((operator.mul, operator.imul), "fmul")
