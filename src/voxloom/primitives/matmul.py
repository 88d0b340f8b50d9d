"""`spmm` and `sddmm`, each the other's derivative."""

from collections.abc import Sequence

from voxloom.frameworks import Array, Call, Op, Spec, framework_of
from voxloom.frameworks.base import compute_dtype
from voxloom.primitives.adjacency import CSR, NO_CSR, Adjacency, edge_count, output_rows
from voxloom.runtime.dispatch import Kernel


def spmm(x: Array, weights: Array, adjacency: Adjacency, *, counts: Array = None) -> Array:
    """y[i] = Σ weights[e] · x[j] over the edges e from j to i. An empty list gives 0.

    Args:
        x: (N, C) floats, or int32 or int64 for a plain sum.
        weights: (E,) of `compute_dtype`, or None for ones.
        adjacency: The plan.
        counts: (M,) int32, instead of weights: y[i] is divided by max(counts[i], 1).
    """
    backward = adjacency.backward if framework_of(x).tracks(x, weights) else NO_CSR
    return _spmm(x, weights, *adjacency.forward, counts, None, *backward)[0]


def sddmm(x: Array, g: Array, adjacency: Adjacency) -> Array:
    """dw[e] = x[j] · g[i] for the edge e from j to i, and 0 for a skipped one."""
    return _dot(x, g, adjacency.forward, adjacency.backward if framework_of(x).tracks(x, g) else NO_CSR)


def gather(x: Array, rows: Array) -> Array:
    """y[i] = x[rows[i]], or 0 where that is -1. `rows` is (M,) int32, and may repeat."""
    return spmm(x, None, Adjacency(CSR(None, rows[:, None]), x))


def _dot(x: Array, g: Array, forward: Sequence[Array], backward: Sequence[Array]) -> Array:
    if forward[2] is not None:  # the weights lie in the other direction's order
        x, g, forward, backward = g, x, backward, forward
    return _sddmm(x, g, *forward, *backward)[0]


def _spmm_shapes(
    x: Spec,
    weights: Spec | None,
    splits: Spec | None,
    columns: Spec,
    edge_ids: Spec | None,
    row_counts: Spec | None,
    column_counts: Spec | None,
    reversed_splits: Spec | None = None,
    reversed_columns: Spec | None = None,
    reversed_edge_ids: Spec | None = None,
) -> tuple[Spec]:
    return (Spec((output_rows(splits, columns), x.shape[1]), x.dtype),)


def _spmm_vjp(call: Call, g: Array, needed: Sequence[bool]) -> tuple[Array, Array]:
    x, weights = call.inputs[:2]
    forward, (row_counts, column_counts), backward = call.inputs[2:5], call.inputs[5:7], call.inputs[7:]
    dx = _spmm(g, weights, *backward, column_counts, row_counts, *forward)[0] if needed[0] else None
    return dx, _dot(x, g, forward, backward) if needed[1] else None


def _sddmm_shapes(
    x: Spec,
    g: Spec,
    splits: Spec | None,
    columns: Spec,
    edge_ids: Spec | None = None,
    reversed_splits: Spec | None = None,
    reversed_columns: Spec | None = None,
    reversed_edge_ids: Spec | None = None,
) -> tuple[Spec]:
    return (Spec((edge_count(columns),), compute_dtype(x.dtype)),)


def _sddmm_vjp(call: Call, dw: Array, needed: Sequence[bool]) -> tuple[Array, Array]:
    (x, g), forward, backward = call.inputs[:2], call.inputs[2:5], call.inputs[5:]
    dx = _spmm(g, dw, *backward, None, None, *forward)[0] if needed[0] else None
    return dx, _spmm(x, dw, *forward, None, None, *backward)[0] if needed[1] else None


# y[i] = Σ weights[edge_ids[e]] · x[j] / max(column_counts[j], 1) / max(row_counts[i], 1), leaving out what is None.
_spmm = Op("spmm", Kernel("spmm", "voxloom.primitives.{}.matmul"), _spmm_shapes, wrt=(0, 1), vjp=_spmm_vjp, arity=7)

_sddmm = Op(
    "sddmm",
    Kernel("sddmm", "voxloom.primitives.{}.matmul"),
    _sddmm_shapes,
    wrt=(0, 1),
    vjp=_sddmm_vjp,
    arity=4,
)
