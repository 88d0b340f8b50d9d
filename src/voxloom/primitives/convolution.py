"""`conv` and `conv_weight`, which between them give each other's derivatives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from voxloom.frameworks import Array, Call, Op, Spec, framework_of
from voxloom.primitives.taps import Taps
from voxloom.runtime.dispatch import Kernel


class Norm(NamedTuple):
    """Batch norm with fixed statistics: (y - mean) / sqrt(variance + eps) · scale + shift, each (Cout,)."""

    mean: Array
    variance: Array
    scale: Array
    shift: Array
    eps: float


_NO_NORM = Norm(None, None, None, None, 0.0)


def conv(
    x: Array,
    weight: Array,
    taps: Taps,
    *,
    groups: int = 1,
    bias: Array = None,
    norm: Norm | None = None,
    residual: Array = None,
    relu: bool = False,
) -> Array:
    """y[i] = Σ x[j] @ weight[t] over the taps t of i; then bias, norm, residual and ReLU, in that order.

    When no gradient is needed, the kernel takes those last steps itself.

    Args:
        x: (N, Cin).
        weight: (K, Cin / groups, Cout), of the same type, with any strides.
        taps: The plan.
        groups: Output channels of group g read only input channels of group g.
        bias: (Cout,), of any float type.
        norm: Its arrays may be of any float type.
        residual: (M, Cout), of the type of `x`.
        relu: Whether to clamp the result at 0.
    """
    framework = framework_of(x)
    mean, variance, scale, shift, eps = norm or _NO_NORM
    if not framework.tracks(x, weight, bias, scale, shift, residual):
        # For one use, the kernel is quicker without a schedule, so it gets one only if the map has been reused.
        arrays = x, weight, taps.table, taps.layouts.get("schedule"), bias, mean, variance, scale, shift, residual
        return framework.apply(_fused_conv, arrays, {"groups": groups, "mirror": False, "eps": eps, "relu": relu})[0]
    plan = Layouts.of(taps, pairs=framework.tracks(weight), backward=framework.tracks(x))
    (y,) = _conv(x, weight, *plan, groups=groups, mirror=False)
    dtype = framework.dtype(y)
    if bias is not None:
        y = y + framework.astype(bias, dtype)
    if norm is not None:
        y = framework.astype(y, framework.dtype(mean))
        y = framework.astype((y - mean) * (scale * (variance + eps) ** -0.5) + shift, dtype)
    if residual is not None:
        y = y + residual
    return framework.where(y <= 0, 0.0, y) if relu else y


def conv_weight(x: Array, g: Array, taps: Taps, *, groups: int = 1) -> Array:
    """dW[t] = Σ x[j]ᵀ g[i] over the links of tap t: the gradient of `conv` in its weight."""
    plan = Layouts.of(taps, pairs=True, backward=framework_of(x).tracks(x, g))
    return weight_gradient(x, g, None, plan, {"groups": groups, "mirror": False})


class Layouts(NamedTuple):
    """A kernel map as flat arrays. The reversed ones are None if it is symmetric, or if nothing will read them.

    A Triton kernel that is given None for its schedule or pairs works them out from the table, or does without.
    """

    table: Array
    schedule: Array
    pairs: Array
    reversed_table: Array = None
    reversed_schedule: Array = None
    reversed_pairs: Array = None

    @classmethod
    def of(cls, taps: Taps, *, pairs: bool, backward: bool) -> "Layouts":
        forward = taps.table, taps.schedule(), taps.pairs() if pairs else None
        if taps.symmetric or not backward:
            return cls(*forward)
        reverse = taps.reversed()
        return cls(*forward, reverse.table, reverse.schedule())


def input_gradient(g: Array, weight: Array, plan: Layouts, options: dict[str, Any]) -> Array:
    framework, groups, mirror = framework_of(g), options["groups"], options["mirror"]
    if groups == 1:
        transposed = framework.permute(weight, (0, 2, 1))
    else:
        taps, c_in, c_out = weight.shape
        split = framework.reshape(weight, (taps, c_in, groups, c_out // groups))
        transposed = framework.reshape(framework.permute(split, (0, 3, 2, 1)), (taps, -1, groups * c_in))
    if plan.reversed_table is None:
        return _conv(g, transposed, *plan, groups=groups, mirror=not mirror)[0]
    return _conv(g, transposed, *plan[3:], *plan[:3], groups=groups, mirror=mirror)[0]


def weight_gradient(x: Array, g: Array, weight: Array, plan: Layouts, options: dict[str, Any]) -> Array:
    return _conv_weight(x, g, plan.table, plan.pairs, weight, plan.schedule, *plan[3:], **options)[0]


def _conv_shapes(
    x: Spec,
    weight: Spec,
    table: Spec,
    schedule: Spec | None,
    pairs: Spec | None = None,
    reversed_table: Spec | None = None,
    reversed_schedule: Spec | None = None,
    reversed_pairs: Spec | None = None,
    *,
    groups: int,
    mirror: bool,
) -> tuple[Spec]:
    return (Spec((table.shape[1], weight.shape[2]), x.dtype),)


def _fused_conv_shapes(
    x: Spec,
    weight: Spec,
    table: Spec,
    schedule: Spec | None,
    bias: Spec | None,
    mean: Spec | None,
    variance: Spec | None,
    scale: Spec | None,
    shift: Spec | None,
    residual: Spec | None,
    *,
    groups: int,
    mirror: bool,
    eps: float,
    relu: bool,
) -> tuple[Spec]:
    return _conv_shapes(x, weight, table, schedule, groups=groups, mirror=mirror)


def _conv_vjp(call: Call, g: Array, needed: Sequence[bool]) -> tuple[Array, Array]:
    (x, weight), plan = call.inputs[:2], Layouts(*call.inputs[2:])
    dx = input_gradient(g, weight, plan, call.options) if needed[0] else None
    return dx, weight_gradient(x, g, framework_of(g).stop_gradient(weight), plan, call.options) if needed[1] else None


def _conv_weight_shapes(
    x: Spec,
    g: Spec,
    table: Spec,
    pairs: Spec | None,
    weight: Spec | None,
    schedule: Spec | None = None,
    reversed_table: Spec | None = None,
    reversed_schedule: Spec | None = None,
    reversed_pairs: Spec | None = None,
    *,
    groups: int,
    mirror: bool,
) -> tuple[Spec]:
    return (Spec((table.shape[0], x.shape[1] // groups, g.shape[1]), (weight or x).dtype),)


def _conv_weight_vjp(call: Call, dw: Array, needed: Sequence[bool]) -> tuple[Array, Array]:
    x, g, table, pairs, _, schedule, *reversal = call.inputs
    plan = Layouts(table, schedule, pairs, *reversal)
    dx = input_gradient(g, dw, plan, call.options) if needed[0] else None
    return dx, _conv(x, dw, *plan, **call.options)[0] if needed[1] else None


# Its signature is that of `fused_conv`, whose last steps are optional. With `mirror`, row t of the table goes with
# weight[K - 1 - t].
_kernel = Kernel("conv", "voxloom.primitives.{}.conv")
_conv = Op("conv", _kernel, _conv_shapes, wrt=(0, 1), vjp=_conv_vjp, arity=4, strided=(1,))
_fused_conv = Op("fused_conv", _kernel, _fused_conv_shapes, strided=(1,))

# The weight is never read. The result has its type, and may have its strides, which spares autograd a cast and a copy.
_conv_weight = Op(
    "conv_weight",
    Kernel("conv_weight", "voxloom.primitives.{}.conv_weight"),
    _conv_weight_shapes,
    wrt=(0, 1),
    vjp=_conv_weight_vjp,
    arity=5,
    strided=(4,),
)
