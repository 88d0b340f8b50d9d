"""The SIMD steps of a tree search.

The tree fixes their widths, 8 boxes and 16 points, and LLVM maps those onto the target's registers. They take flat
float arrays or `stack` memory, and check no bounds. A row travels as the bits of an integer, in a float's place.
Boxes and points are measured by the same operations in the same order, with none fused, so a box is never further than
a point inside it. Distances order as their bits do, and are compared as integers where that is quicker.
"""

from collections.abc import Callable
from math import inf
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from voxloom.neighbors.tree import L1, L2, LEAF, NO_ROW, SLOT_VALUES

FAN = 8
"""The boxes of a node's great-grandchildren form a group, and are measured at once."""

GROUP_VALUES = 8 * FAN
"""A group holds low x, y, z, high x, y, z and the lowest rows, `FAN` of each, then padding."""

LEAF_VALUES = SLOT_VALUES * LEAF
"""A leaf holds x, y, z and the rows, `LEAF` of each."""

STACK_VALUES = 128
_I32, _I64 = ir.IntType(32), ir.IntType(64)


class _Emitter:
    """Writes LLVM instructions on vectors of one float type."""

    def __init__(self, builder: Any, dtype: Any) -> None:
        self.builder = builder
        self.real = ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType()
        self.whole = ir.IntType(dtype.bitwidth)

    def load(self, data: Any, at: Any, lanes: int, offset: int = 0, kind: Any = None) -> Any:
        address = self.builder.gep(data, [self.builder.add(at, _I64(offset))])
        pointer = ir.VectorType(kind or self.real, lanes).as_pointer()
        return self.builder.load(self.builder.bitcast(address, pointer), align=4)

    def store(self, data: Any, at: Any, value: Any) -> None:
        self.builder.store(value, self.builder.bitcast(self.builder.gep(data, [at]), value.type.as_pointer()), align=4)

    def shuffle(self, a: Any, b: Any, picks: Any) -> Any:
        picks = list(picks)
        return self.builder.shuffle_vector(a, b, ir.VectorType(_I32, len(picks))(picks))

    def splat(self, scalar: Any, lanes: int) -> Any:
        first = self.builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, _I32(0))
        return self.shuffle(first, first, [0] * lanes)

    def pick(self, comparison: str, a: Any, b: Any) -> Any:
        """a where it compares so with b, and elsewhere b."""
        compare = self.builder.fcmp_ordered if a.type.element == self.real else self.builder.icmp_signed
        return self.builder.select(compare(comparison, a, b), a, b)

    def extreme(self, comparison: str, values: Any) -> Any:
        """The least or the greatest of the values, in every lane."""
        lanes = values.type.count
        for shift in reversed(range(lanes.bit_length() - 1)):
            values = self.pick(comparison, self.shuffle(values, values, (i ^ 1 << shift for i in range(lanes))), values)
        return values

    def bits(self, flags: Any) -> Any:
        return self.builder.zext(self.builder.bitcast(flags, ir.IntType(flags.type.count)), _I64)

    def norm(self, offsets: list[Any], metric: Any) -> Any:
        b = self.builder
        result = cgutils.alloca_once(b, offsets[0].type)
        with b.if_else(b.icmp_signed("==", metric, _I64(L2)), likely=True) as (squared, other):
            with squared:
                x, y, z = (b.fmul(offset, offset) for offset in offsets)
                b.store(b.fadd(b.fadd(x, y), z), result)
            with other:
                x, y, z = (self.pick(">", offset, b.fneg(offset)) for offset in offsets)
                total, largest = b.fadd(b.fadd(x, y), z), self.pick(">", self.pick(">", x, y), z)
                b.store(b.select(b.icmp_signed("==", metric, _I64(L1)), total, largest), result)
        return b.load(result)


def _step(result: Any, arguments: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """Type an intrinsic. `emit` gets an emitter, then arrays as pointers, integers as int64 and tuples as lists."""
    dtype = arguments[0].dtype

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def convert(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                return context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.BaseTuple):
                return list(map(convert, kind, cgutils.unpack_tuple(builder, value)))
            if isinstance(kind, types.Number):
                return context.cast(builder, value, kind, types.int64 if isinstance(kind, types.Integer) else dtype)
            return value

        found = emit(_Emitter(builder, dtype), builder, *map(convert, arguments, values))
        return context.make_tuple(builder, result, found) if isinstance(found, tuple) else found

    return result(*arguments), codegen


@intrinsic
def stack(_: Any, like: Any) -> Any:
    """`STACK_VALUES` elements of the array's type, which live as long as the calling function."""

    def emit(e: _Emitter, b: Any, like: Any) -> Any:
        memory = cgutils.alloca_once(b, e.real, size=STACK_VALUES)
        memory.align = 64
        return memory

    return _step(types.CPointer(like.dtype), (like,), emit)


@intrinsic
def get_row(_: Any, values: Any, at: Any) -> Any:
    """The row that is stored at an index."""

    def emit(e: _Emitter, b: Any, values: Any, at: Any) -> Any:
        return b.sext(b.bitcast(b.load(b.gep(values, [at])), e.whole), _I64)

    return _step(types.int64, (values, at), emit)


@intrinsic
def set_row(_: Any, values: Any, at: Any, row: Any) -> Any:
    """Store a row at an index."""

    def emit(e: _Emitter, b: Any, values: Any, at: Any, row: Any) -> None:
        b.store(b.bitcast(b.trunc(row, e.whole), e.real), b.gep(values, [at]))

    return _step(types.void, (values, at, row), emit)


@intrinsic
def copy_slot(_: Any, target: Any, to: Any, source: Any, at: Any) -> Any:
    """Copy `SLOT_VALUES` elements."""

    def emit(e: _Emitter, b: Any, target: Any, to: Any, source: Any, at: Any) -> None:
        e.store(target, to, e.load(source, at, SLOT_VALUES))

    return _step(types.void, (target, to, source, at), emit)


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The position of the lowest bit that is set."""
    return types.int64(types.int64), lambda context, b, signature, args: b.cttz(args[0], cgutils.true_bit)


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    """How many bits are set."""
    return types.int64(types.int64), lambda context, b, signature, args: b.ctpop(args[0])


@intrinsic
def measure_boxes(_: Any, boxes: Any, group: Any, query: Any, metric: Any, nodes: Any, gaps: Any, at: Any) -> Any:
    """Write the distances to a group's boxes to `gaps[at:]`: infinite outside the inclusive range of `nodes`."""

    def emit(e: _Emitter, b: Any, boxes: Any, group: Any, query: Any, metric: Any, nodes: Any, *out: Any) -> None:
        start, floats, offsets = b.mul(group, _I64(GROUP_VALUES)), ir.VectorType(e.real, FAN), []
        for axis in range(3):
            at = e.splat(query[axis], FAN)
            low, high = (e.load(boxes, start, FAN, side * FAN) for side in (axis, axis + 3))
            offsets.append(b.fsub(e.pick(">", low, e.pick("<", high, at)), at))
        first, last = (e.splat(b.trunc(b.sub(node, b.mul(group, _I64(FAN))), _I32), FAN) for node in nodes)
        lane = first.type(list(range(FAN)))
        outside = b.or_(b.icmp_signed("<", lane, first), b.icmp_signed(">", lane, last))
        gaps, at = out
        e.store(gaps, at, b.select(outside, floats([inf] * FAN), e.norm(offsets, metric)))

    return _step(types.void, (boxes, group, query, metric, nodes, gaps, at), emit)


@intrinsic
def measure_leaf(_: Any, leaves: Any, leaf: Any, query: Any, metric: Any, limit: Any, distances: Any) -> Any:
    """Write the distances to a leaf's points, with infinity for NaN; return a bit for each one within `limit`."""

    def emit(e: _Emitter, b: Any, leaves: Any, leaf: Any, query: Any, metric: Any, limit: Any, distances: Any) -> Any:
        start = b.mul(leaf, _I64(LEAF_VALUES))
        offsets = [b.fsub(e.load(leaves, start, LEAF, axis * LEAF), e.splat(query[axis], LEAF)) for axis in range(3)]
        found = e.norm(offsets, metric)
        e.store(distances, _I64(0), e.pick("<", found, found.type([inf] * LEAF)))
        return e.bits(b.fcmp_ordered("<=", found, e.splat(limit, LEAF)))

    return _step(types.int64, (leaves, leaf, query, metric, limit, distances), emit)


def _taker(lanes: int) -> Any:
    @intrinsic
    def take(_: Any, values: Any, at: Any) -> Any:
        def emit(e: _Emitter, b: Any, values: Any, at: Any) -> Any:
            loaded = e.load(values, at, lanes, kind=e.whole)
            least = e.extreme("<", loaded)
            lane = b.cttz(e.bits(b.icmp_signed("==", loaded, least)), cgutils.true_bit)
            taken = b.icmp_signed("==", loaded.type(list(range(lanes))), e.splat(b.trunc(lane, e.whole), lanes))
            e.store(values, at, b.select(taken, e.splat(b.bitcast(e.real(inf), e.whole), lanes), loaded))
            return b.bitcast(b.extract_element(least, _I32(0)), e.real), lane

        return _step(types.Tuple((values.dtype, types.int64)), (values, at), emit)

    return take


# (values, at) -> the least distance of a run and its first lane, which becomes infinite.
take_box, take_point = _taker(FAN), _taker(LEAF)


@intrinsic
def insert(_: Any, best: Any, size: Any, distance: Any, row: Any) -> Any:
    """Insert into a sorted list, whose last entry drops out. It has `size` distances, a multiple of 8, then rows."""

    def emit(e: _Emitter, b: Any, best: Any, size: Any, distance: Any, row: Any) -> None:
        new, new_row = e.splat(b.bitcast(distance, e.whole), FAN), e.splat(b.trunc(row, e.whole), FAN)
        carry, row_carry = cgutils.alloca_once_value(b, new), cgutils.alloca_once_value(b, new_row)

        def handed_on(values: Any, carry: Any) -> Any:
            shifted = e.shuffle(b.load(carry), values, range(FAN - 1, 2 * FAN - 1))
            b.store(values, carry)
            return shifted

        with cgutils.for_range_slice(b, _I64(0), size, _I64(FAN)) as (at, _):
            old, old_row = (e.load(best, place, FAN, kind=e.whole) for place in (at, b.add(at, size)))
            moves = b.icmp_signed("<", b.add(new, b.sext(b.icmp_signed("<", new_row, old_row), new.type)), old)
            # A minimum, since LLVM turns a choice by `moves` into a masked store, which is slow on AMD.
            e.store(best, at, e.pick("<", old, handed_on(e.pick(">", old, new), carry)))
            e.store(
                best, b.add(at, size), b.select(moves, handed_on(b.select(moves, old_row, new_row), row_carry), old_row)
            )

    return _step(types.void, (best, size, distance, row), emit)


@intrinsic
def lower_reach(_: Any, reach: Any, rows: Any, at: Any, distances: Any, taken: Any) -> Any:
    """Lower a leaf's entries of `reach` to its distances, and to -1 where the int32 `rows` hold `taken`."""

    def emit(e: _Emitter, b: Any, reach: Any, rows: Any, at: Any, distances: Any, taken: Any) -> None:
        found, old = e.load(distances, _I64(0), LEAF, kind=e.whole), e.load(reach, at, LEAF, kind=e.whole)
        never = e.splat(b.bitcast(e.real(-1), e.whole), LEAF)
        is_taken = b.icmp_signed("==", e.load(rows, at, LEAF, kind=_I32), e.splat(b.trunc(taken, _I32), LEAF))
        e.store(reach, at, e.pick("<", b.select(is_taken, never, found), old))

    return _step(types.void, (reach, rows, at, distances, taken), emit)


def _farthest_finder(lanes: int) -> Any:
    @intrinsic
    def find(_: Any, reach: Any, rows: Any, at: Any) -> Any:
        def emit(e: _Emitter, b: Any, reach: Any, rows: Any, at: Any) -> Any:
            loaded, own = e.load(reach, at, lanes), e.load(rows, at, lanes, kind=_I32)
            most = e.extreme(">", loaded)
            tied = b.select(b.fcmp_ordered("==", loaded, most), own, own.type([NO_ROW] * lanes))
            return b.extract_element(most, _I32(0)), b.sext(b.extract_element(e.extreme("<", tied), _I32(0)), _I64)

        return _step(types.Tuple((reach.dtype, types.int64)), (reach, rows, at), emit)

    return find


# (reach, rows, at) -> the greatest reach of a run, and the lowest of the int32 rows that have it.
farthest_box, farthest_point = _farthest_finder(FAN), _farthest_finder(LEAF)
