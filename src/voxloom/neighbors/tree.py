"""The k-d tree that every search walks. It is implicit, so its size depends on the number of points alone.

Points are moved into *slots*, cloud by cloud, and each run of `LEAF` slots is a leaf. The leaves, padded to a power of
two called the *width*, are nodes `width` to `2 * width - 1` of a binary heap. A node halves its slots along its widest
axis, and never moves a point past one of another cloud, so one tree serves a whole batch: a query keeps to the span
of slots that its cloud fills.

A tree is three arrays, whose inner order is each back end's own:

- `leaves`: x, y, z and the bits of the row, per slot. Padding and non-finite points are NaN.
- `boxes`: the bounds of each node, and its lowest row, which lets a search skip ties that it would lose.
- `clouds`: the label of each slot, or nothing if there is one cloud.
"""

import numpy as np

from voxloom.frameworks import Op, Spec
from voxloom.runtime.buffers import cast, namespace
from voxloom.runtime.dispatch import Buffer, Kernel

LEAF = 16
SLOT_VALUES = 4
BOX_VALUES = 16
"""The length of `boxes`, for each leaf of the width."""

NO_ROW = 2**31 - 1
"""The row of a neighbour not yet found, which loses every tie."""

L2, L1, LINF = range(3)
"""Metrics, as kernels take them. L2 distances are squared."""

NO_TREE = (None, None, None)
Tree = tuple[Buffer, Buffer, Buffer]


def tree_sizes(points: int) -> tuple[int, int]:
    """The number of slots, and the width."""
    leaves = max(-(-points // LEAF), 1)
    return leaves * LEAF, max(1 << (leaves - 1).bit_length(), 4)


def local_tree(tree: tuple[Buffer, ...], may_move: bool) -> tuple[Buffer, ...]:
    """The tree, or none if a framework has moved it here from the other back end. Only the CPU's boxes end in 0."""
    if may_move and bool(tree[1][-1] == 0) != isinstance(tree[1], np.ndarray):
        return NO_TREE
    return tree


def _tree_shapes(points: Spec, batch: Spec | None) -> tuple[Spec, Spec, Spec]:
    count = points.shape[0]
    sizes = (None, None) if count is None else (tree_sizes(count)[0] * SLOT_VALUES, tree_sizes(count)[1] * BOX_VALUES)
    labels = "uint32" if batch is not None and batch.dtype == "uint32" else "int64"
    return Spec(sizes[:1], points.dtype), Spec(sizes[1:], points.dtype), Spec((0 if batch is None else count,), labels)


def _plan(points: Buffer, batch: Buffer) -> Tree:
    leaves, boxes, clouds = build_tree(points, batch)
    if batch is not None and batch.dtype == namespace(batch).uint32:  # JAX would narrow int64 to int32
        clouds = cast(clouds, "uint32")
    return leaves, boxes, clouds


# (points, batch) -> (leaves, boxes, clouds)
build_tree = Kernel("build_tree", "voxloom.neighbors.{}.tree")
plan_tree = Op("build_tree", _plan, _tree_shapes)
