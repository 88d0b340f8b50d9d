"""The geometry of a kernel on the lattice."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from voxloom.frameworks.checks import as_integers

MAX_TAPS = 2**15
MAX_STEP = 2**20

Axes = tuple[int, ...]
Size = int | Sequence[int]


class Window(NamedTuple):
    """Input c feeds output o through tap t when c = o·stride − padding + t·dilation, on every axis.

    Taps are numbered with the last axis fastest.
    """

    kernel: Axes
    stride: Axes
    padding: Axes
    dilation: Axes

    def fan_out(self, transposed: bool) -> int:
        """The most outputs that one input feeds."""
        if transposed:
            return math.prod(self.kernel)
        return math.prod([-(-k * math.gcd(s, d) // s) for k, s, _, d in zip(*self)])

    def output_shape(self, caller: str, shape: Axes | None) -> Axes | None:
        """The shape that a dense convolution would give."""
        if shape is None:
            return None
        sizes = tuple([(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in zip(shape, *self)])
        if min(sizes) < 1:
            raise ValueError(
                f"{caller}: kernel {self.kernel} at dilation {self.dilation} does not fit in shape {shape} with "
                f"padding {self.padding}. Add padding, or enlarge the shape."
            )
        return as_integers(caller, "the output's shape", sizes, len(sizes), 1)

    def transposed_shape(self, caller: str, shape: Axes | None, output_padding: Axes) -> Axes | None:
        """The shape that a dense transposed convolution would give."""
        if shape is None:
            return None
        axes = zip(shape, output_padding, *self)
        sizes = tuple([(n - 1) * s - 2 * p + d * (k - 1) + extra + 1 for n, extra, k, s, p, d in axes])
        if min(sizes) < 1:
            raise ValueError(f"{caller}: padding {self.padding} leaves an output of shape {sizes}. Use less padding.")
        return as_integers(caller, "the output's shape", sizes, len(sizes), 1)


def axes_advice(columns: int, axes: int, otherwise: str) -> str:
    """The cure for coords whose columns are not a kernel's axes. Other libraries put the cloud in the first column."""
    if columns == axes + 1:
        return "If the first column of coords numbers the clouds, pass coords[:, 1:] and batch=coords[:, 0]."
    return otherwise


def make_window(caller: str, ndim: int, kernel: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    """Check a caller's options, each one integer or one per axis."""
    if isinstance(kernel, tuple | list) and len(kernel) != ndim:
        advice = axes_advice(ndim, len(kernel), f"Pass one integer, or {ndim}.")
        raise ValueError(f"{caller}: kernel_size is {kernel!r}, but there are {ndim} axes. {advice}")
    kernel = as_integers(caller, "kernel_size", kernel, ndim, 1, MAX_TAPS)
    if math.prod(kernel) > MAX_TAPS:
        raise ValueError(
            f"{caller}: kernel {kernel} has {math.prod(kernel):,} taps, and the limit is {MAX_TAPS:,}. "
            "Use a smaller kernel, with dilation if it must reach far."
        )
    return Window(
        kernel,
        as_integers(caller, "stride", stride, ndim, 1, MAX_STEP),
        as_integers(caller, "padding", padding, ndim, 0, MAX_STEP),
        as_integers(caller, "dilation", dilation, ndim, 1, MAX_STEP),
    )


def centered_window(caller: str, ndim: int, kernel: Any, dilation: Any) -> Window:
    """The window of a submanifold convolution."""
    kernel, stride, _, dilation = make_window(caller, ndim, kernel, 1, 0, dilation)
    if math.prod(kernel) % 2 == 0:
        raise ValueError(
            f"{caller}: kernel {kernel} is even on some axis, so it has no centre. "
            "Use odd sizes, or sparse_conv with padding and onto=x."
        )
    return Window(kernel, stride, tuple([k // 2 * d for k, d in zip(kernel, dilation)]), dilation)
