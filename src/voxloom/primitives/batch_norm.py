"""Batch norm by a batch's own statistics, with the residual and ReLU that follow it. Padding rows do not count."""

from collections.abc import Sequence

from voxloom.frameworks import Array, Call, Op, Spec, framework_of
from voxloom.frameworks.base import compute_dtype
from voxloom.runtime.dispatch import Kernel

MEAN, INVERSE, GAIN, SHIFT, VARIANCE, COUNT = range(6)
"""The rows of `statistics`: y = (x - mean) · gain + shift. The inverse is 1 / deviation; the variance is unbiased."""


def batch_norm(
    x: Array,
    weight: Array,
    bias: Array,
    *,
    eps: float,
    batch: Array = None,
    residual: Array = None,
    relu: bool = False,
    running: Sequence[Array] = (None, None, None),
    momentum: float = 0.0,
) -> tuple[Array, ...]:
    """Normalise each channel, add a residual and apply a ReLU. Returns y and the (6, C) statistics.

    Args:
        x: (N, C) floats.
        weight: (C,).
        bias: (C,).
        eps: Is added to the variance.
        batch: (N,) int32. A row where it is -1 is left out of the statistics, and normalises to 0.
        residual: As `x`.
        relu: Whether to clamp the result at 0.
        running: A layer's mean, variance and count of batches, which the kernel updates in place unless there are
            fewer than two rows. That saves a GPU five launches. Pass them only where the kernel gets the arrays' own
            memory, and nothing traces the call.
        momentum: The share of this batch in that update.
    """
    op = _batch_norm_add_relu if relu and residual is not None else _batch_norm
    return op(x, weight, bias, residual, batch, *running, eps=eps, momentum=momentum, relu=relu)


def _vjp(call: Call, g: Array, needed: Sequence[bool]) -> tuple[Array, ...]:
    (x, weight, _, _, batch), (y, statistics) = call.inputs[:5], call.outputs
    if not framework_of(g).tracks(g, x, weight):
        dx, dw, db, passed = _backward(g, x, y, statistics, batch, relu=call.options["relu"])
        return dx, dw, db, g if y is None else passed
    local = _Linearization(call)
    passed = local.through_relu(g)
    real = local.real(passed)
    return local.through_norm(real), (real * local.normalized).sum(0), real.sum(0), passed


def _jvp(call: Call, tangents: Sequence[Array]) -> Array:
    local, (dx, dw, db, dr) = _Linearization(call), (0.0 if tangent is None else tangent for tangent in tangents)
    zeros = 0 * local.normalized
    total = local.through_norm(local.real(zeros + dx)) + local.normalized * dw + local.real(zeros + db) + dr
    return local.framework.astype(local.through_relu(total), local.framework.dtype(call.inputs[0]))


class _Linearization:
    """The derivative at one call, in the framework's own arithmetic, so that it can be differentiated again."""

    def __init__(self, call: Call) -> None:
        (x, self.weight, _, _, self.batch), (y, statistics) = call.inputs[:5], call.outputs
        self.framework = framework = framework_of(x)
        self.dtype, self.count = (
            framework.dtype(statistics),
            framework.where(statistics[COUNT] < 1, 1, statistics[COUNT]),
        )
        x = self.real(x)
        centered = self.real(x - x.sum(0) / self.count)
        self.inverse = ((centered * centered).sum(0) / self.count + call.options["eps"]) ** -0.5
        self.normalized, self.stopped = centered * self.inverse, None
        if call.options["relu"]:
            self.stopped = (
                self.real((x - statistics[MEAN]) * statistics[GAIN] + statistics[SHIFT]) if y is None else y
            ) <= 0

    def real(self, rows: Array) -> Array:
        rows = self.framework.astype(rows, self.dtype)
        return rows if self.batch is None else self.framework.where(self.batch[:, None] >= 0, rows, 0.0)

    def through_relu(self, rows: Array) -> Array:
        return rows if self.stopped is None else self.framework.where(self.stopped, 0.0, rows)

    def through_norm(self, rows: Array) -> Array:
        """The Jacobian in x is symmetric, so this serves tangents and gradients alike."""
        explained = (rows.sum(0) + self.normalized * (rows * self.normalized).sum(0)) / self.count
        return self.real(self.weight * self.inverse * (rows - explained))


def statistics_spec(x: Spec) -> Spec:
    return Spec((COUNT + 1, x.shape[1]), compute_dtype(x.dtype))


def _shapes(
    x: Spec,
    weight: Spec,
    bias: Spec,
    residual: Spec | None,
    batch: Spec | None,
    running_mean: Spec | None,
    running_var: Spec | None,
    batches: Spec | None,
    *,
    eps: float,
    momentum: float,
    relu: bool,
) -> tuple[Spec, Spec]:
    return x, statistics_spec(x)


def _backward_shapes(
    g: Spec, x: Spec, y: Spec | None, statistics: Spec, batch: Spec | None, *, relu: bool
) -> tuple[Spec, Spec, Spec, Spec]:
    per_channel = Spec(x.shape[1:], statistics.dtype)
    return x, per_channel, per_channel, per_channel if y is None else x


# Without a residual, the backward pass works out from x what the ReLU let through, and so need not keep y.
_kernel = Kernel("batch_norm", "voxloom.primitives.{}.batch_norm")
_batch_norm, _batch_norm_add_relu = (
    Op(name, _kernel, _shapes, wrt=(0, 1, 2, 3), vjp=_vjp, jvp=_jvp, keeps=kept)
    for name, kept in (("batch_norm", (1,)), ("batch_norm_add_relu", (0, 1)))
)

# Returns the gradients of x, weight and bias; and, given y, the g that its ReLU let through (else that of bias again).
_backward = Op(
    "batch_norm_backward", Kernel("batch_norm_backward", "voxloom.primitives.{}.batch_norm"), _backward_shapes
)
