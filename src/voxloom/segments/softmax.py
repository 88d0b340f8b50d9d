"""Softmax within segments, as one operator, so that only its result is kept for the gradient."""

from collections.abc import Sequence

import numpy as np

from voxloom.frameworks import Array, Call, Op, Spec, framework_of
from voxloom.runtime.buffers import namespace
from voxloom.runtime.dispatch import KERNELS, Buffer
from voxloom.segments.grouping import Segments


def softmax(x: Array, segments: Segments) -> Array:
    """Of (N, C) floats, channel by channel. Half types are computed in float32."""
    framework = framework_of(x)
    dtype = framework.dtype(x)
    (y,) = _softmax(framework.widened(x), *segments)
    return framework.astype(y, dtype)


def _forward(x: Buffer, splits: Buffer, order: Buffer, owners: Buffer, counts: Buffer) -> tuple[Buffer]:
    def sums(values: Buffer, splits: Buffer, columns: Buffer) -> Buffer:
        return KERNELS["spmm"](values, None, splits, columns, None, None, None)[0]

    xp = namespace(x)
    highest, _ = KERNELS["segment_max"](x, splits, order, smallest=False, winners=False)
    y = sums(highest.clip(min=xp.finfo(x.dtype).min), None, owners)
    with np.errstate(all="ignore"):
        xp.exp(xp.subtract(x, y, out=y), out=y)
        # The greatest term is 1, so a smaller total is that of a segment whose every value is -inf.
        y /= sums(sums(y, splits, order).clip(min=1), None, owners)
    y[owners[:, 0] < 0] = 0
    return (y,)


def _shapes(x: Spec, splits: Spec, order: Spec, owners: Spec, counts: Spec) -> tuple[Spec]:
    return (x,)


def _derivative(call: Call, v: Array) -> Array:
    """The Jacobian, diag(y) - y yᵀ, is symmetric, so this is both its product and its transpose's."""
    y, segments = call.outputs[0], Segments(*call.inputs[1:])
    weighted = framework_of(y).where(segments.owners < 0, 0.0, y * v)
    return weighted - y * segments.spread(segments.reduce(weighted, "sum"))


def _vjp(call: Call, g: Array, needed: Sequence[bool]) -> tuple[Array]:
    return (_derivative(call, g),)


def _jvp(call: Call, tangents: Sequence[Array]) -> Array:
    return _derivative(call, tangents[0])


_softmax = Op("segment_softmax", _forward, _shapes, wrt=(0,), vjp=_vjp, jvp=_jvp, keeps=(0,))
