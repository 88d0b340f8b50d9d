"""`maximum`, and `route`, its derivative."""

from collections.abc import Sequence

from voxloom.frameworks import Array, Call, Op, Spec, framework_of
from voxloom.primitives.edges import NO_LISTS, Edges, output_rows
from voxloom.runtime.dispatch import Kernel


def maximum(x: Array, edges: Edges, *, smallest: bool = False, every_tie: bool = False) -> Array:
    """y[i, c] = max x[j, c] over the list of i. A NaN wins, and an empty list gives 0.

    Args:
        x: (N, C) floats, int32 or int64.
        edges: The plan. No list may name a row twice.
        smallest: Take the minimum instead.
        every_tie: Give the whole gradient to every tied row, not only to the lowest.
    """
    tracked = framework_of(x).tracks(x)
    backward = edges.backward if tracked else NO_LISTS
    op = _maximum_by_value if every_tie else _maximum
    return op(x, *edges.forward[:2], *backward[:2], smallest=smallest, winners=tracked and not every_tie)[0]


def _maximum_shapes(x: Spec, splits: Spec | None, columns: Spec, *, smallest: bool, winners: bool) -> tuple[Spec, Spec]:
    rows = output_rows(splits, columns)
    return Spec((rows, x.shape[1]), x.dtype), Spec((rows, x.shape[1] if winners else 0), "int32")


def _labels(call: Call) -> tuple[Array, Array]:
    """What `route` compares, on the side of the inputs and of the outputs."""
    if call.options["winners"]:
        return None, call.outputs[1]
    constant = framework_of(call.inputs[0]).stop_gradient
    return constant(call.inputs[0]), constant(call.outputs[0])


def _maximum_vjp(call: Call, g: Array, needed: Sequence[bool]) -> tuple[Array, ...]:
    inputs, outputs = _labels(call)
    return _route(g, outputs, inputs, *call.inputs[3:], *call.inputs[1:3])


def _maximum_jvp(call: Call, tangents: Sequence[Array]) -> Array:
    return _route(tangents[0], *_labels(call), *call.inputs[1:])[0]


def _route_shapes(v: Spec, a: Spec | None, b: Spec | None, splits: Spec | None, columns: Spec) -> tuple[Spec]:
    return (Spec((output_rows(splits, columns), v.shape[1]), v.dtype),)


def _route_vjp(call: Call, g: Array, needed: Sequence[bool]) -> tuple[Array, ...]:
    _, a, b = call.inputs[:3]
    return _route(g, b, a, *call.inputs[5:], *call.inputs[3:5])


# (x, splits, columns, *, smallest, winners) -> (y, winners). A winner is the lowest row with the extreme value (or
# with a NaN), and -1 for an empty list. Unless asked for, the winners have no columns.
_kernel = Kernel("maximum", "voxloom.primitives.{}.extremes")
_maximum, _maximum_by_value = (
    Op(name, _kernel, _maximum_shapes, wrt=(0,), vjp=_maximum_vjp, jvp=_maximum_jvp, keeps=(kept,), arity=3)
    for name, kept in (("maximum", 1), ("maximum_by_value", 0))
)

# (v, a, b, splits, columns) -> (y,), where y[i, c] = Σ v[j, c] over the listed j with a[j, c] == b[i, c].
# Either label may be None, which stands for the row's own number; the other is then int32.
_route = Op(
    "route", Kernel("route", "voxloom.primitives.{}.extremes"), _route_shapes, wrt=(0,), vjp=_route_vjp, arity=5
)
