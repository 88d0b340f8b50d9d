"""Convolution over the caller's own neighbour lists."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from voxloom.frameworks import Array, Call, Op, Spec, common_framework, framework_of
from voxloom.frameworks.base import FLOAT_TYPES, compute_dtype
from voxloom.frameworks.checks import as_integer, check_array, check_same_rows
from voxloom.primitives.adjacency import CSR, output_rows
from voxloom.runtime.dispatch import Buffer
from voxloom.sparse import csr_blocks
from voxloom.sparse.convolution import prepare
from voxloom.sparse.window import MAX_TAPS

INDEX_TYPES = ("int64", "int32", "int16", "int8", "uint8")
_DEFAULT_SCRATCH = 256 << 20


class WeightedCSR(NamedTuple):
    """Lists whose edge e, from input j to output i, has the factor input_scale[j] · edge_scale[e] · output_scale[i].

    That is then divided by input_total[j] and output_total[i]: the inverse of a subnormal total would overflow.
    A scale or total that is None or empty stands for ones. The operators check the rest when they read it.
    """

    csr: CSR
    taps: Array
    edge_scale: Array = None
    input_scale: Array = None
    output_scale: Array = None
    input_total: Array = None
    output_total: Array = None

    @classmethod
    def of(cls, splits: Array, indices: Array, *others: Array) -> "WeightedCSR":
        return cls(CSR(splits, indices), *others)

    def arrays(self) -> tuple[Array, ...]:
        """What `of` takes."""
        return *self.csr[:2], *self[1:]


def csr_conv(
    features: Array,
    weight: Array,
    indices: Array,
    taps: Array,
    splits: Array,
    bias: Array = None,
    *,
    point_importance: Array = None,
    edge_importance: Array = None,
    normalize: bool = False,
    max_scratch_bytes: int | None = None,
) -> Array:
    """Convolve over lists of neighbours: y[i] = Σ features[indices[e]] @ weight[taps[e]], over the edges e of i.

    Gradients reach `features`, `weight` and `bias`. The importances are constants.

    Args:
        features: (N, Cin).
        weight: (*kernel, Cin, Cout). Taps are numbered with the kernel's last axis fastest.
        indices: (E,) the input row of each edge.
        taps: (E,) the tap of each edge. Edges of one output may share a tap, and then add up.
        splits: (M + 1,): output i owns the edges from `splits[i]` up to `splits[i + 1]`.
        bias: (Cout,).
        point_importance: (N,) scales each input row.
        edge_importance: (E,) scales each edge.
        normalize: Divide each output by the sum of its edge importances, or else by its number of edges.
            A sum of 0 counts as 1.
        max_scratch_bytes: The most working memory to use, 256 MiB by default. It does not count the results,
            one divisor per output, or the reversed copy of the lists that the gradient in `features` needs.

    Returns:
        (M, Cout).

    >>> import numpy as np, voxloom as vl
    >>> x, weight = np.array([[1.0], [10.0]]), np.array([2.0, 3.0]).reshape(2, 1, 1)
    >>> vl.csr_conv(x, weight, np.array([0, 1, 1]), np.array([0, 0, 1]), np.array([0, 2, 3])).tolist()
    [[22.0], [30.0]]
    """
    caller, lists = "csr_conv", {"indices": indices, "taps": taps, "splits": splits}
    scales = {"point_importance": point_importance, "edge_importance": edge_importance}
    framework = common_framework(caller, features=features, **lists, **scales)
    x, weight = checked_operands(caller, features, weight, bias)
    for name, array in lists.items():
        common_framework(caller, **{name: array})
        check_array(caller, name, framework, array, ("M + 1" if name == "splits" else "E",), INDEX_TYPES)
    for (name, scale), other, size in zip(scales.items(), (("features", x), ("indices", indices)), "NE"):
        if scale is not None:
            check_array(caller, name, framework, scale, (size,), FLOAT_TYPES)
            check_same_rows(caller, name, scale, *other)
    least = csr_blocks.least_scratch(weight.shape, framework.dtype(x))
    scratch = max(least, _DEFAULT_SCRATCH)
    if max_scratch_bytes is not None:
        scratch = as_integer(caller, "max_scratch_bytes", max_scratch_bytes, least, 2**62)
    graph = WeightedCSR.of(splits, indices, taps, as_scale(edge_importance, x), as_scale(point_importance, x))
    y = convolve(caller, x, weight, normalized(caller, graph, x, scratch) if normalize else graph, scratch)
    return y if bias is None else y + framework.astype(bias, framework.dtype(y))


def checked_operands(caller: str, features: Array, weight: Array, bias: Array) -> tuple[Array, Array]:
    """Return the features and a (K, Cin, Cout) weight, of one type."""
    framework = common_framework(caller, weight=weight, features=features)
    check_array(caller, "features", framework, features, ("N", "Cin"), FLOAT_TYPES)
    if len(weight.shape) < 3:
        raise ValueError(f"{caller}: weight has shape {tuple(weight.shape)}. Pass (*kernel, Cin, Cout).")
    features, weight = prepare(caller, features, weight, bias, 1)
    as_integer(caller, "the number of taps", weight.shape[0], 1, MAX_TAPS)
    return features, weight


def as_scale(scale: Array, x: Array) -> Array:
    """An importance as a constant, of the type that scales rows of `x`."""
    framework = framework_of(x)
    dtype = compute_dtype(framework.dtype(x))
    return None if scale is None else framework.astype(framework.stop_gradient(scale), dtype)


def normalized(caller: str, graph: WeightedCSR, x: Array, scratch: int) -> WeightedCSR:
    """Divide each output by the sum of its edge scales."""
    options = {"caller": caller, "dtype": compute_dtype(framework_of(x).dtype(x)), "scratch": scratch}
    return graph._replace(output_total=_totals(*graph.csr[:2], graph.edge_scale, **options)[0])


def convolve(caller: str, x: Array, weight: Array, graph: WeightedCSR, scratch: int) -> Array:
    """y[i] = Σ factor · x[j] @ weight[tap], over the edges of i. `weight` is (K, Cin, Cout)."""
    return _conv(x, weight, *graph.arrays(), caller=caller, scratch=scratch)[0]


def weight_gradient(caller: str, x: Array, g: Array, graph: WeightedCSR, scratch: int, count: int) -> Array:
    """dW[tap] = Σ factor · x[j]ᵀ g[i], for each of `count` taps."""
    return _conv_weight(x, g, *graph.arrays(), caller=caller, scratch=scratch, count=count)[0]


def _input_gradient(call: Call, g: Array, weight: Array) -> Array:
    graph, caller = WeightedCSR.of(*call.inputs[2:]), call.options["caller"]
    source = framework_of(g).stop_gradient(call.inputs[0])
    reverse = WeightedCSR.of(*reverse_lists(*graph.csr[:2], source, graph.taps, graph.edge_scale, caller=caller))
    reverse = reverse._replace(input_scale=graph.output_scale, output_scale=graph.input_scale)
    reverse = reverse._replace(input_total=graph.output_total, output_total=graph.input_total)
    return convolve(caller, g, framework_of(g).permute(weight, (0, 2, 1)), reverse, call.options["scratch"])


def _conv_vjp(call: Call, g: Array, needed: Sequence[bool]) -> tuple[Array, Array]:
    x, weight, *graph = call.inputs
    dx = _input_gradient(call, g, weight) if needed[0] else None
    return dx, _conv_weight(x, g, *graph, **call.options, count=weight.shape[0])[0] if needed[1] else None


def _conv_weight_vjp(call: Call, dw: Array, needed: Sequence[bool]) -> tuple[Array, Array]:
    (x, g, *graph), caller, scratch = call.inputs, call.options["caller"], call.options["scratch"]
    dx = _input_gradient(call, g, dw) if needed[0] else None
    return dx, _conv(x, dw, *graph, caller=caller, scratch=scratch)[0] if needed[1] else None


def _conv_shapes(
    x: Spec,
    weight: Spec,
    splits: Spec,
    indices: Spec,
    taps: Spec,
    edge_scale: Spec | None,
    input_scale: Spec | None,
    output_scale: Spec | None,
    input_total: Spec | None,
    output_total: Spec | None,
    *,
    caller: str,
    scratch: int,
) -> tuple[Spec]:
    return (Spec((output_rows(splits, indices), weight.shape[2]), x.dtype),)


def _conv_weight_shapes(
    x: Spec,
    g: Spec,
    splits: Spec,
    indices: Spec,
    taps: Spec,
    edge_scale: Spec | None,
    input_scale: Spec | None,
    output_scale: Spec | None,
    input_total: Spec | None,
    output_total: Spec | None,
    *,
    caller: str,
    scratch: int,
    count: int,
) -> tuple[Spec]:
    return (Spec((count, x.shape[1], g.shape[1]), x.dtype),)


def _reversed_shapes(
    splits: Spec, indices: Spec, source: Spec, taps: Spec, scale: Spec | None = None, *, caller: str
) -> tuple[Spec, Spec, Spec, Spec]:
    rows = source.shape[0]
    lists = Spec((None if rows is None else rows + 1,), "int32"), Spec(indices.shape, "int32")
    return *lists, taps, scale or Spec((0,), taps.dtype)


def _reverse(
    splits: Buffer, indices: Buffer, source: Buffer, taps: Buffer, scale: Buffer = None, *, caller: str
) -> Any:
    return csr_blocks.reverse_lists(splits, indices, source, taps, taps[:0] if scale is None else scale, caller=caller)


def _totals_shapes(
    splits: Spec, indices: Spec, scale: Spec | None, *, caller: str, dtype: str, scratch: int
) -> tuple[Spec]:
    return (Spec((output_rows(splits, indices),), dtype),)


_conv = Op("csr_conv", csr_blocks.convolve, _conv_shapes, wrt=(0, 1), vjp=_conv_vjp, strided=(1,))
_conv_weight = Op("csr_conv_weight", csr_blocks.weight_gradient, _conv_weight_shapes, wrt=(0, 1), vjp=_conv_weight_vjp)
_totals = Op("csr_totals", csr_blocks.totals, _totals_shapes)

# Returns its lists, taps and scales with list j holding the outputs that j feeds, ascending. `source` is any array with
# a row per input.
reverse_lists = Op("reverse_lists", _reverse, _reversed_shapes, strided=(2,))
