"""How much two rotated boxes share.

The kernels clamp the outline of one footprint into the other, and take the area inside the clamped curve, which is the
area that they share. Nothing is sorted and no corner is classed as in or out, so shared edges need no special case.
"""

from collections.abc import Sequence

import numpy as np

from voxloom.boxes.arguments import MODES
from voxloom.boxes.derivatives import overlap_partials
from voxloom.frameworks import Array, Call, Op, Spec, common_framework, framework_of
from voxloom.frameworks.base import compute_dtype
from voxloom.frameworks.checks import MAX_ROWS, check_choice, check_matrix, check_same_rows
from voxloom.primitives import CSR, Adjacency, spmm
from voxloom.runtime.buffers import arange, cast, namespace
from voxloom.runtime.dispatch import Buffer, Kernel

# (a, b, bev, iou, aligned) -> (values,), which is (N, M), or (N,) if aligned
#
# The volume that two boxes share, or with `iou` its ratio to their union. With `bev`, all have z = 0 and height 1.
# It is exactly 0 if they only touch, or if either is not finite or has a size that is not positive.
intersect_boxes = Kernel("intersect_boxes", "voxloom.boxes.{}.overlap")


def _intersect(a: Buffer, b: Buffer, *, bev: bool, iou: bool, aligned: bool) -> tuple[Buffer, ...]:
    if not aligned and a.shape[0] * b.shape[0] > MAX_ROWS:
        raise ValueError(
            f"box_{'iou' if iou else 'overlap'}: {len(a):,} by {len(b):,} boxes make more than {MAX_ROWS:,} pairs. "
            "Compare some of them at a time, or pass aligned=True to compare row with row."
        )
    return intersect_boxes(a, b, bev=bev, iou=iou, aligned=aligned)


def _overlap_shapes(a: Spec, b: Spec, *, bev: bool, iou: bool, aligned: bool) -> tuple[Spec]:
    return (Spec(a.shape[:1] if aligned else (a.shape[0], b.shape[0]), a.dtype),)


def _partials(call: Call, side: int) -> Array:
    """The derivatives of each result in the 7 numbers of its box from `a`, which is side 0, or from `b`."""
    (a, b), options = call.inputs, call.options
    (areas,) = _overlap(a, b, bev=True, iou=False, aligned=options["aligned"])
    pair = (a, b) if options["aligned"] else (a[:, None], b[None])
    return overlap_partials(pair[side], pair[1 - side], areas[..., None], bev=options["bev"], iou=options["iou"])


def _matrix_gradient(a: Buffer, b: Buffer, g: Buffer, *, bev: bool, iou: bool) -> tuple[Buffer]:
    """The gradient of `a`, summed over the few pairs that overlap. It has no derivatives of its own."""
    xp, (areas,) = namespace(a), intersect_boxes(a, b, bev=True, iou=False, aligned=False)
    rows, columns = xp.where((areas > 0) & (g != 0))
    with np.errstate(all="ignore"):
        terms = overlap_partials(a[rows], b[columns], areas[rows, columns, None], bev=bev, iou=iou)
        terms *= g[rows, columns, None]
    splits = cast(xp.searchsorted(cast(rows, "int32"), arange(len(a) + 1, a)), "int32")
    return (spmm(terms, None, Adjacency(CSR(splits, arange(len(rows), a)), terms)),)


def _gradient_shapes(a: Spec, b: Spec, g: Spec, *, bev: bool, iou: bool) -> tuple[Spec]:
    return (a,)


_overlap_backward = Op("box_overlap_backward", _matrix_gradient, _gradient_shapes)


def _overlap_vjp(call: Call, g: Array, needed: Sequence[bool]) -> list[Array]:
    framework, options = framework_of(g), call.options

    def gradient(side: int) -> Array:
        if options["aligned"]:
            return _partials(call, side) * g[:, None]
        if framework.tracks(g, *call.inputs):
            return framework.sum(_partials(call, side) * g[..., None], 1 - side)
        arrays = call.inputs[side], call.inputs[1 - side], framework.permute(g, (side, 1 - side))
        return _overlap_backward(*arrays, bev=options["bev"], iou=options["iou"])[0]

    return [gradient(side) if needed[side] else None for side in (0, 1)]


def _overlap_jvp(call: Call, tangents: Sequence[Array]) -> Array:
    terms = [
        _partials(call, side) * (tangent if call.options["aligned"] or side else tangent[:, None])
        for side, tangent in enumerate(tangents)
        if tangent is not None
    ]
    return framework_of(terms[0]).sum(sum(terms[1:], terms[0]), -1)


_overlap = Op("box_overlap", _intersect, _overlap_shapes, wrt=(0, 1), vjp=_overlap_vjp, jvp=_overlap_jvp)


def _compare(caller: str, a: Array, b: Array, mode: str, aligned: bool, *, iou: bool) -> Array:
    framework = common_framework(caller, a=a, b=b)
    check_matrix(caller, framework, "a", a, 7)
    check_matrix(caller, framework, "b", b, 7)
    check_choice(caller, "mode", mode, MODES)
    if aligned:
        check_same_rows(caller, "b", b, "a", a)
    dtype, options = compute_dtype(framework.dtype(a), framework.dtype(b)), {"iou": iou, "aligned": bool(aligned)}
    (values,) = _overlap(framework.astype(a, dtype), framework.astype(b, dtype), bev=mode == "bev", **options)
    return framework.astype(values, framework.dtype(a)) if framework.dtype(a) == framework.dtype(b) else values


def box_iou(a: Array, b: Array, *, mode: str = "3d", aligned: bool = False) -> Array:
    """Measure the intersection over union of rotated boxes.

    Args:
        a: (N, 7) float: the centre x, y, z; the size along the box's own x, y, z; yaw in radians, anticlockwise.
        b: (M, 7) float.
        mode: "3d" compares volumes. "bev" compares footprints, and ignores z and height.
        aligned: Compare each row of `a` with the same row of `b` only.

    Returns:
        (N, M) values from 0 to 1, or (N,) if aligned. Gradients reach both. A box that is not finite, or has a size
        of 0 or less, gives 0 and has no gradient.

    >>> import numpy as np, voxloom as vl
    >>> a, b = np.array([[0.0, 0, 0, 4, 2, 2, 0]]), np.array([[0.0, 0, 1, 4, 2, 4, 0], [9, 0, 0, 4, 2, 2, 0.5]])
    >>> vl.box_iou(a, b).tolist(), vl.box_iou(a, b, mode="bev").tolist()
    ([[0.5, 0.0]], [[1.0, 0.0]])
    """
    return _compare("box_iou", a, b, mode, aligned, iou=True)


def box_overlap(a: Array, b: Array, *, mode: str = "3d", aligned: bool = False) -> Array:
    """Measure the volume that rotated boxes share, or with mode "bev" the area. All else is as in `box_iou`.

    >>> import numpy as np
    >>> box_overlap(np.array([[0.0, 0, 0, 4, 2, 2, 0]]), np.array([[1.0, 0, 0, 4, 2, 2, 0]]), mode="bev").tolist()
    [[6.0]]
    """
    return _compare("box_overlap", a, b, mode, aligned, iou=False)
