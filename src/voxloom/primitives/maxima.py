"""`segment_max`, and `segment_max_backward`, its derivative."""

from collections.abc import Sequence

from voxloom.frameworks import Array, Call, Op, Spec, framework_of
from voxloom.primitives.adjacency import NO_CSR, Adjacency, output_rows
from voxloom.runtime.dispatch import Kernel


def segment_max(x: Array, adjacency: Adjacency, *, smallest: bool = False, every_tie: bool = False) -> Array:
    """y[i, c] = max x[j, c] over the list of i. A NaN wins, and an empty list gives 0.

    Args:
        x: (N, C) floats, int32 or int64.
        adjacency: The plan. No list may name a row twice.
        smallest: Take the minimum instead.
        every_tie: Give the whole gradient to every tied row, not only to the lowest.
    """
    tracked = framework_of(x).tracks(x)
    backward = adjacency.backward if tracked else NO_CSR
    op = _segment_max_by_value if every_tie else _segment_max
    return op(x, *adjacency.forward[:2], *backward[:2], smallest=smallest, winners=tracked and not every_tie)[0]


def segment_argmax(x: Array, adjacency: Adjacency, *, smallest: bool = False) -> tuple[Array, ...]:
    """`segment_max`, and the lowest row that holds each result, in int32. An empty list gives -1."""
    backward = adjacency.backward if framework_of(x).tracks(x) else NO_CSR
    return _segment_max(x, *adjacency.forward[:2], *backward[:2], smallest=smallest, winners=True)


def _segment_max_shapes(
    x: Spec,
    splits: Spec | None,
    columns: Spec,
    reversed_splits: Spec | None = None,
    reversed_columns: Spec | None = None,
    *,
    smallest: bool,
    winners: bool,
) -> tuple[Spec, Spec]:
    rows = output_rows(splits, columns)
    return Spec((rows, x.shape[1]), x.dtype), Spec((rows, x.shape[1] if winners else 0), "int32")


def _labels(call: Call) -> tuple[Array, Array]:
    """What `segment_max_backward` compares, on the side of the inputs and of the outputs."""
    if call.options["winners"]:
        return None, call.outputs[1]
    constant = framework_of(call.inputs[0]).stop_gradient
    return constant(call.inputs[0]), constant(call.outputs[0])


def _segment_max_vjp(call: Call, g: Array, needed: Sequence[bool]) -> tuple[Array, ...]:
    inputs, outputs = _labels(call)
    return _segment_max_backward(g, outputs, inputs, *call.inputs[3:], *call.inputs[1:3])


def _segment_max_jvp(call: Call, tangents: Sequence[Array]) -> Array:
    return _segment_max_backward(tangents[0], *_labels(call), *call.inputs[1:])[0]


def _segment_max_backward_shapes(
    v: Spec,
    a: Spec | None,
    b: Spec | None,
    splits: Spec | None,
    columns: Spec,
    reversed_splits: Spec | None = None,
    reversed_columns: Spec | None = None,
) -> tuple[Spec]:
    return (Spec((output_rows(splits, columns), v.shape[1]), v.dtype),)


def _segment_max_backward_vjp(call: Call, g: Array, needed: Sequence[bool]) -> tuple[Array, ...]:
    _, a, b = call.inputs[:3]
    return _segment_max_backward(g, b, a, *call.inputs[5:], *call.inputs[3:5])


# Returns (y, winners). A winner is the lowest row with the extreme value (or with a NaN), and -1 for an empty list.
# Unless asked for, the winners have no columns.
_kernel = Kernel("segment_max", "voxloom.primitives.{}.maxima")
_segment_max, _segment_max_by_value = (
    Op(name, _kernel, _segment_max_shapes, wrt=(0,), vjp=_segment_max_vjp, jvp=_segment_max_jvp, keeps=(kept,), arity=3)
    for name, kept in (("segment_max", 1), ("segment_max_by_value", 0))
)

# y[i, c] = Σ v[j, c] over the listed j with a[j, c] == b[i, c].
# Either label may be None, which stands for the row's own number; the other is then int32.
_segment_max_backward = Op(
    "segment_max_backward",
    Kernel("segment_max_backward", "voxloom.primitives.{}.maxima"),
    _segment_max_backward_shapes,
    wrt=(0,),
    vjp=_segment_max_backward_vjp,
    arity=5,
)
