"""SIMD steps for Numba kernels, written as plain Python.

A `@traced` function runs once, while its kernel compiles, and each operation in it writes an LLVM instruction. So its
loops unroll, its tests of constants vanish, and Numba has no types to infer; `loop`, `repeat` and `when` write control
flow instead. Vectors may have any number of lanes, which LLVM maps onto registers.
"""

import inspect
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Annotated, Any, get_args, get_origin

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from voxloom.runtime.numba_internals import Guard, cgutils, cpu_features, open_array
from voxloom.runtime.numba_internals import trailing_zeros as trailing_zeros

VECTOR_BYTES = 64 if "+avx512f" in cpu_features() else 32 if "+avx" in cpu_features() else 16
"""The width of a register."""

REGISTERS = 32 if VECTOR_BYTES == 64 or platform.machine().lower() in ("aarch64", "arm64") else 16
"""How many of those there are."""

FLOAT64, INT32, INT64 = ir.DoubleType(), ir.IntType(32), ir.IntType(64)
_BITS = {ir.FloatType(): INT32, FLOAT64: INT64}


def _arithmetic(on_floats: str, on_integers: str, neutral: int | None = None, swap: bool = False) -> Any:
    def method(self: "Value", other: Any) -> Any:
        if not isinstance(other, Value):
            if other == neutral:
                return self
            if other == 0 and on_floats == "fmul":
                return other
        a, b = _alike(other, self) if swap else _alike(self, other)
        if a.kind not in _BITS:
            return a.make(on_integers, a.ir, b.ir)
        return a.make(on_floats, a.ir, b.ir, flags=["contract"])

    return method


def _comparison(symbol: str) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        a, b = _alike(self, other)
        return a.make("fcmp_ordered" if a.kind in _BITS else "icmp_signed", symbol, a.ir, b.ir)

    return method


class Value:
    """A number or a vector of numbers. Numbers are broadcast, and a product may be fused with a sum."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir = builder, value
        self.lanes, self.kind = getattr(value.type, "count", 0), getattr(value.type, "element", value.type)

    __add__ = __radd__ = _arithmetic("fadd", "add", 0)
    __mul__ = __rmul__ = _arithmetic("fmul", "mul", 1)
    __sub__, __rsub__ = _arithmetic("fsub", "sub", 0), _arithmetic("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "", 1), _arithmetic("fdiv", "", swap=True)
    __and__, __or__ = _arithmetic("", "and_"), _arithmetic("", "or_")
    __xor__, __lshift__, __rshift__ = _arithmetic("", "xor"), _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __neg__(self) -> "Value":
        return self.make("fneg", self.ir)

    def __invert__(self) -> "Value":
        return self.make("not_", self.ir)

    def __getitem__(self, lane: int) -> "Value":
        return self.make("extract_element", self.ir, INT32(lane))

    def make(self, instruction: str, *operands: Any, **options: Any) -> "Value":
        return Value(self.builder, getattr(self.builder, instruction)(*operands, **options))

    def constant(self, number: float) -> "Value":
        return Value(self.builder, self.kind(number))

    def _shaped(self, kind: Any) -> Any:
        return ir.VectorType(kind, self.lanes) if self.lanes else kind

    def to(self, kind: Any) -> "Value":
        """Convert to another type of number. A flag becomes the float 1, or the integer -1."""
        if kind == self.kind:
            return self
        if kind in _BITS:
            instruction = "uitofp" if self.kind not in _BITS else "fpext" if kind == FLOAT64 else "fptrunc"
        elif self.kind in _BITS:
            instruction = "fptosi"
        else:
            instruction = "sext" if kind.width > self.kind.width else "trunc"
        return self.make(instruction, self.ir, self._shaped(kind))

    def bits(self) -> "Value":
        """The bits of a float, as an integer."""
        return self.make("bitcast", self.ir, self._shaped(_BITS[self.kind]))

    def reals(self) -> "Value":
        """The float whose bits an integer holds."""
        return self.make("bitcast", self.ir, self._shaped(FLOAT64 if self.kind == INT64 else ir.FloatType()))

    def mask(self) -> "Value":
        """An int64 with a bit for each flag."""
        return self.make("zext", self.make("bitcast", self.ir, ir.IntType(self.lanes)).ir, INT64)

    def bit_count(self) -> "Value":
        return self.make("ctpop", self.ir)

    def trailing_zeros(self) -> "Value":
        """Of an integer that is not 0."""
        return self.make("cttz", self.ir, cgutils.true_bit)

    def square(self) -> "Value":
        """A square that is never fused with a sum, and so rounds alike on every device."""
        return self.make("fmul", self.ir, self.ir)

    def spread(self, lanes: int) -> "Value":
        return _alike(self, lanes=lanes)[0]

    def across(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """All the lanes combined, in every lane."""
        result = self
        for shift in reversed(range(self.lanes.bit_length() - 1)):
            result = combine(result.shuffled(lane ^ 1 << shift for lane in range(self.lanes)), result)
        return result

    def counting(self, lanes: int) -> "Value":
        """This integer and the ones that follow it."""
        return self + Value(self.builder, ir.VectorType(self.kind, lanes)(list(range(lanes))))

    def shuffled(self, picks: Iterable[int], then: "Value | None" = None) -> "Value":
        """Some of the lanes of this vector, which are followed by those of `then`."""
        picks = list(picks)
        return self.make("shuffle_vector", self.ir, (then or self).ir, ir.VectorType(INT32, len(picks))(picks))

    def call(self, name: str, *others: "Value") -> "Value":
        """Apply one of LLVM's functions of floats, such as "sqrt"."""
        operands = [value.ir for value in (self, *others)]
        suffix = f"v{self.lanes}" * bool(self.lanes) + self.kind.intrinsic_name
        signature = ir.FunctionType(self.ir.type, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}.{suffix}")
        return self.make("call", function, operands)


Real = Annotated[Value, "real"]
"""As the result of a `traced` function, a float of the type of its first argument's elements."""


def vector(numbers: Sequence[Value]) -> Value:
    result = Value(numbers[0].builder, ir.VectorType(numbers[0].kind, len(numbers))(ir.Undefined))
    for lane, number in enumerate(numbers):
        result = result.make("insert_element", result.ir, number.ir, INT32(lane))
    return result


def _alike(*operands: Any, lanes: int = 0) -> list[Value]:
    """The operands as values of one type, which is that of the first value among them."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    kind = FLOAT64 if values[0].kind == ir.IntType(1) and float in map(type, operands) else values[0].kind
    lanes = max(lanes, *(value.lanes for value in values))
    found = [x.to(kind) if isinstance(x, Value) else Value(values[0].builder, kind(x)) for x in operands]
    return [x if x.lanes == lanes else vector([x]).shuffled([0] * lanes) for x in found]


def where(flags: Value, a: Any, b: Any) -> Value:
    if not isinstance(a, Value) and not isinstance(b, Value):
        a = Value(flags.builder, FLOAT64(a))
    a, b = _alike(a, b, lanes=flags.lanes)
    return a.make("select", flags.ir, a.ir, b.ir)


def minimum(a: Value, b: Any) -> Value:
    """The lesser, or b if either is NaN."""
    a, b = _alike(a, b)
    return where(a < b, a, b)


def maximum(a: Value, b: Any) -> Value:
    """The greater, or b if either is NaN."""
    a, b = _alike(a, b)
    return where(a > b, a, b)


class Memory:
    """A flat view of an array. `memory[at]` is a number or, for a vector of indices, a vector.

    Attributes:
        lanes: How many of its elements fill a register.
        size: The number of elements, of a whole array only.
    """

    size: Value

    def __init__(self, builder: Any, pointer: Any, kind: Any, guard: Guard | None = None) -> None:
        self._builder, self._pointer, self.kind, self._guard = builder, pointer, kind, guard
        self.lanes = 8 * VECTOR_BYTES // _BITS.get(kind, kind).width

    def __add__(self, at: Any) -> "Memory":
        offset = at.to(INT64).ir if isinstance(at, Value) else INT64(at)
        return Memory(self._builder, self._builder.gep(self._pointer, [offset]), self.kind, self._guard)

    def _address(self, at: Any, kind: Any) -> Any:
        pointer = (self + at)._pointer
        if self._guard:
            self._guard(pointer, getattr(kind, "count", 1))
        return self._builder.bitcast(pointer, kind.as_pointer())

    def __getitem__(self, at: Any) -> Value:
        if isinstance(at, Value) and at.lanes:
            return vector([self[at[lane]] for lane in range(at.lanes)])
        return Value(self._builder, self._builder.load(self._address(at, self.kind)))

    def __setitem__(self, at: Any, value: Value) -> None:
        """Write a number, or a vector from there on."""
        value = value.to(self.kind).ir
        self._builder.store(value, self._address(at, value.type), align=4)

    def run(self, at: Any, lanes: int) -> Value:
        """The vector that starts at an index."""
        return Value(self._builder, self._builder.load(self._address(at, ir.VectorType(self.kind, lanes)), align=4))

    def prefetch(self, at: Any, level: int = 1) -> None:
        """Start to fetch the line at an index, which may lie outside the array, into a level of the cache."""
        address = self._builder.bitcast((self + at)._pointer, cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [address.type, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(self._builder.module, signature, "llvm.prefetch.p0")
        self._builder.call(function, [address, INT32(0), INT32(4 - level), INT32(1)])  # to read, as data

    def fill(self, at: Any, lanes: int, number: float) -> None:
        self[at] = self.constant(number, lanes)

    def constant(self, number: float, lanes: int = 0) -> Value:
        return Value(self._builder, ir.VectorType(self.kind, lanes)([number] * lanes) if lanes else self.kind(number))

    def bits(self) -> "Memory":
        """The same floats, as integers."""
        kind = _BITS[self.kind]
        return Memory(self._builder, self._builder.bitcast(self._pointer, kind.as_pointer()), kind, self._guard)


class Variable:
    """A value that changes inside `loop`, `repeat` or `when`."""

    def __init__(self, initial: Value) -> None:
        self._builder, self._cell = initial.builder, cgutils.alloca_once_value(initial.builder, initial.ir)

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._cell))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.ir, self._cell)


@contextmanager
def loop(start: Value | int, stop: Value, stride: int = 1) -> Iterator[Value]:
    """A `for` loop over a range, which gives its int64 index."""
    stop, start, step = _alike(stop.to(INT64), start, stride)
    with cgutils.for_range_slice(stop.builder, start.ir, stop.ir, step.ir) as (index, _):
        yield Value(stop.builder, index)


def spans(count: Value, lanes: int) -> Iterator[tuple[Value, int]]:
    """Loops that cover a range with ever shorter vectors. Each gives its index and its lanes."""
    start: Value | int = 0
    for size in sorted({lanes, min(lanes, 4), 1}, reverse=True):
        with loop(start, count & -size, size) as at:
            yield at, size
        start = count & -size


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """A `while` loop."""
    flag = condition()
    body, end = flag.builder.append_basic_block(), flag.builder.append_basic_block()
    flag.builder.cbranch(flag.ir, body, end)
    flag.builder.position_at_end(body)
    yield
    flag.builder.cbranch(condition().ir, body, end)
    flag.builder.position_at_end(end)


@contextmanager
def set_bits(bits: Value) -> Iterator[Value]:
    """A loop over the places of an integer's ones, from the lowest."""
    left = Variable(bits)
    with repeat(lambda: ~left.value.equals(0)):
        yield left.value.trailing_zeros()
        left.value &= left.value - 1


def when(flag: Value, likely: bool | None = None) -> AbstractContextManager[Any]:
    """An `if`."""
    return flag.builder.if_then(flag.ir, likely)


def stack_of(size: int) -> Any:
    """Define `stack(like)`, which gives a kernel `size` elements of an array's type for as long as it runs."""

    @intrinsic
    def stack(_: Any, like: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            memory = cgutils.alloca_once(builder, context.get_data_type(like.dtype), size=size)
            memory.align = 64
            return memory

        return types.CPointer(like.dtype)(like), codegen

    return stack


def traced(function: Callable[..., Any]) -> Any:
    """Let kernels call a function, whose annotated result is None, an integer `Value`, a `Real` or a tuple of those.

    Arrays and `stack_of` memory reach it as `Memory`, constant integers as themselves and other numbers as `Value`s,
    in tuples too.
    """

    def result_type(annotation: Any, first: Any) -> Any:
        if get_origin(annotation) is tuple:
            return types.Tuple([result_type(item, first) for item in get_args(annotation)])
        return first.dtype if annotation is Real else types.int64 if annotation is Value else types.void

    def codegen(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        def convert(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                return tuple(map(convert, kind, cgutils.unpack_tuple(builder, value)))
            if isinstance(kind, types.Array):
                assert kind.layout == "C", f"{function.__name__} was given a strided array"
                data, size, guard = open_array(context, builder, kind, value)
                memory = Memory(builder, data, context.get_data_type(kind.dtype), guard)
                memory.size = Value(builder, size)
                return memory
            if isinstance(kind, types.CPointer):
                return Memory(builder, value, context.get_data_type(kind.dtype))
            return kind.literal_value if isinstance(kind, types.IntegerLiteral) else Value(builder, value)

        def returned(kind: Any, value: Any) -> Any:
            if isinstance(value, tuple):
                return context.make_tuple(builder, kind, list(map(returned, kind, value)))
            return context.get_dummy_value() if value is None else value.to(context.get_value_type(kind)).ir

        return returned(signature.return_type, function(*convert(signature.args[0], packed[0])))

    def typer(_: Any, *arguments: Any) -> Any:
        result = result_type(inspect.signature(function).return_annotation, arguments[0])
        return result(types.StarArgTuple.from_types(arguments)), codegen

    return intrinsic(prefer_literal=True)(typer)


@traced
def prefetch(array: Memory, at: Value) -> None:
    """`Memory.prefetch`, for kernels."""
    array.prefetch(at)
